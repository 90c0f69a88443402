"""`lowbit bench --op` and `--backend`, with the CPU standing in for a GPU."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lowbit.cli import app

pytest.importorskip("triton")

ROUTER = """
import torch
from lowbit import triton_kernels

def softmax_topk(logits, k, ties, renormalize):
    return triton_kernels.softmax_topk(logits, k, ties={ties}, renormalize=renormalize)
"""


@pytest.fixture
def bench(cpu_as_gpu, monkeypatch, tmp_path, device):
    if device != "cpu":
        pytest.skip("the Triton backend would not run on the stand-in")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["lowbit.cli.bench"], "_device", lambda suites: "cuda")
    return lambda *arguments: CliRunner().invoke(app, ["bench", "--rows=1,2", "--json=report", *arguments])


def test_a_kernel_that_passes_is_timed_beside_ours_and_the_floor(bench):
    Path("right.py").write_text(ROUTER.format(ties="ties"))
    result = bench("--backend", "right.py")
    assert result.exit_code == 0, result.output
    rows = json.loads(Path("report").read_text())["rows"]
    assert [(row["shape"], *row["device_us"]) for row in rows] == [
        (shape, "lowbit", "yours", "read floor") for shape in ("1×128", "2×128")
    ]


def test_a_kernel_that_fails_is_not_timed(bench):
    Path("wrong.py").write_text(ROUTER.format(ties="'last'"))
    result = bench("--backend", "wrong.py")
    assert (result.exit_code, "FAIL softmax_topk" in result.output, Path("report").exists()) == (1, True, False)


def test_an_argument_that_is_written_counts_once_in_the_floor(bench):
    result = bench("--op=rope_into_cache")
    assert result.exit_code == 0, result.output
    one, two = (row["nbytes"] for row in json.loads(Path("report").read_text())["rows"])
    head = 128 * 2
    assert two - one == 2 * 32 * head + 4 * 8 * head + 2 * 4  # q in and out; k, v and the cache; a slot and a position
