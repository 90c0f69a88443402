from importlib import metadata

import pytest
import torch
from typer.testing import CliRunner

from lowbit import metal_kernels
from lowbit.cli import app
from lowbit.cli.doctor import EXTRAS
from lowbit.conformance import backends


def examine():
    """The exit status, and each line by its first word."""
    result = CliRunner().invoke(app, ["doctor"])
    return result.exit_code, dict(line.split(maxsplit=1) for line in result.output.splitlines() if line)


def test_it_says_how_each_backend_runs(backend):
    status, lines = examine()
    loaded = backends.load_backend(backend.name)
    assert status == 0
    assert lines[backend.name].startswith(f"works ({loaded.how})")
    assert ("No GPU, because" in lines[backend.name]) != loaded.on_gpu


def test_what_is_not_installed_is_explained_and_is_no_failure(monkeypatch):
    monkeypatch.setattr(backends, "missing", {"triton": "it exists for Linux only"}.get)
    monkeypatch.setitem(EXTRAS, "no_such_package", "nothing")
    monkeypatch.setitem(EXTRAS, "numpy", "arrays")
    status, lines = examine()
    assert status == 0
    assert lines["triton"] == "absent: it exists for Linux only."
    assert 'pip install ".[no_such_package]"' in lines["no_such_package"]
    assert lines["numpy"] == "installed"


def cannot_compile(w):
    raise PermissionError("the cache is read-only")


@pytest.mark.parametrize(
    ("dequantize", "cause"),
    [(cannot_compile, "PermissionError: the cache is read-only"), (lambda w: torch.zeros(w.shape), "wrong values")],
)
def test_a_broken_backend_fails_with_its_cause_and_the_others_are_still_tried(monkeypatch, dequantize, cause):
    monkeypatch.setattr(metal_kernels, "dequantize", dequantize)
    status, lines = examine()
    assert status == 1
    assert lines["metal"].startswith("BROKEN") and cause in lines["metal"]
    assert lines["ref"].startswith("works")


def test_the_version_is_that_of_the_package():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"lowbit {metadata.version('lowbit')}\n")
