"""What a first run on a Mac meets."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import typer

from lowbit.bench import metal_report
from lowbit.conformance.backends import load_backend
from lowbit.conformance.ops import OPS
from lowbit.conformance.profiles import profile_cases
from lowbit.conformance.runner import check
from lowbit.metal_kernels.emulator import library


@pytest.fixture
def flushing(monkeypatch):
    """Shaders, and nothing else, flush float subnormals, as Apple's GPUs may."""
    dispatch = library.dispatch

    def flushed(*arguments):
        assert torch.set_flush_denormal(True)
        try:
            dispatch(*arguments)
        finally:
            torch.set_flush_denormal(False)

    monkeypatch.setattr(library, "dispatch", flushed)


def test_the_fixture_flushes(flushing, run_snippet):
    assert not run_snippet("y[i] = x[i] / 4;", torch.full((64,), 2.0**-125)).any()


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="the suite would run on the GPU")
@pytest.mark.parametrize("op", OPS)
def test_the_shaders_conform_with_subnormals_flushed(op, flushing):
    formats = ["q4_0", "mxfp4", "nf4"] if OPS[op].formats else []
    recipes = profile_cases("quick", [op], formats)[:: 2 if formats else 5]
    outcomes = [outcome for recipe in recipes for outcome in check(recipe(), [load_backend("metal")])]
    assert [outcome.failure for outcome in outcomes if outcome.failure] == []
    assert any(outcome.status == "passed" for outcome in outcomes)


def test_run_names_a_python_that_is_too_old(tmp_path):
    for name in ("run", "pyproject.toml", "constraints.txt"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    old = tmp_path / "old"
    old.write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.9.6\n')
    old.chmod(0o755)
    done = subprocess.run(["env", f"PYTHON={old}", tmp_path / "run", "true"], capture_output=True, text=True)
    assert done.returncode == 2 and "needs Python 3.11 or later" in done.stderr and "Python 3.9.6" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_report_has_speed_even_after_a_failed_case(mps, monkeypatch, tmp_path):
    commands = []

    def run(command):
        commands.append(command[3])
        return subprocess.CompletedProcess(command, int(command[3] == "conform"))

    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(typer.Exit) as ended:
        metal_report.report(tmp_path / "report")
    assert (commands, ended.value.exit_code) == (["conform", "bench"], 1)
