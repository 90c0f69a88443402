"""Ops and formats from outside the package, in workers, replay files and reports."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lowbit
from lowbit import FORMATS, Array, ops, ref
from lowbit.conformance import Expected, conform, register_cases, replay
from lowbit.conformance.ops import OPS
from lowbit.formats import Bits, BlockFormat, Float, Int

EXAMPLE = Path(__file__).parents[2] / "examples" / "new_op.py"


def command(*arguments, cwd):
    """In a process of its own, since a plugin's ops stay registered."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [sys.executable, "-m", "lowbit", *map(str, arguments)]
    return subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_example_op_passes_on_every_backend_and_a_wrong_kernel_for_it_is_replayed(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "cube.py").write_text("DEVICE = 'cpu'\ndef square(x): return x * x * x")
    options = ["--plugin", EXAMPLE, "--op=square", "--backend=ref,triton,metal,cube.py", "--jobs=1", "--json=report"]
    result = command("conform", *options, cwd=tmp_path)
    outcomes = json.loads((tmp_path / "report").read_text())["outcomes"]
    assert {outcome["backend"] for outcome in outcomes if outcome["status"] != "passed"} == {"cube.py"}
    assert len(outcomes) == 4 * 12
    again = command(*shlex.split(re.search(r"replay +lowbit (.*)", result.stdout)[1]), "--jobs=0", cwd=tmp_path)
    assert (again.returncode, "FAIL square" in again.stdout) == (1, True), again.stderr


def nibbles(name, **options):
    return BlockFormat(name, 32, {"d": 2, "q": 16}, values=Int(Bits("q", 4), zero=8), scale=Float("d"), **options)


def test_a_format_reaches_a_worker_with_its_oracle(register):
    register(nibbles("disputed", oracle=lambda w: np.ones(w.shape, np.float32)))
    register(nibbles("trusted"))
    report = conform("ref", "dequantize", format=["disputed", "trusted"], cases=2)
    assert {outcome.format for outcome in report.failures} == {"disputed"}
    assert report.to_json()["self_consistent_only"] == ["trusted"]


def test_a_format_that_cannot_reach_a_worker_is_refused(register):
    register(nibbles("locked", oracle=lambda w, lock=threading.Lock(): None))  # noqa: B008
    with pytest.raises(ValueError, match=r"locked could not be sent to a worker process: .*lock"):
        conform("ref", "dequantize", format="locked", cases=1)


def test_a_replay_file_holds_its_format(register, tmp_path):
    register(nibbles("saved"))
    wrong = SimpleNamespace(ARRAYS="jax", dequantize=lambda **arguments: -ref.dequantize(**arguments))
    assert not conform(wrong, format="saved", cases=1, failures=tmp_path).passed
    [file] = tmp_path.iterdir()
    del FORMATS["saved"]
    assert not replay(file, wrong).passed
    assert replay(file, ref).summary().endswith("self-consistent only: saved")
    assert FORMATS["saved"].takes_importance
    del FORMATS["saved"]
    register(BlockFormat("saved", 32, {"d": 2, "q": 32}, values=Int(Bits("q", 8)), scale=Float("d")))
    with pytest.raises(ValueError, match="already stands for other storage"):
        replay(file, ref)


@pytest.fixture
def accumulate():
    @lowbit.op(mutates=["total"])
    def accumulate(total: Array, x: Array) -> None: ...

    def cases(draw):
        return {name: draw.floats((3, 5), np.float32, texture="integers") for name in ("total", "x")}

    register_cases(accumulate, cases, lambda total, x: [(Expected(total + x, np.float32),)])
    yield accumulate
    del OPS["accumulate"], ops.OPS["accumulate"]


@pytest.mark.parametrize(
    ("kernel", "rules"),
    [
        (lambda total, x: total.add_(x), set()),
        (lambda total, x: total + x, {"the result is out"}),
        (lambda total, x: (total.add_(x), x[:1].fill_(9))[0], {"inputs are never written"}),
    ],
)
def test_a_mutated_argument_must_be_written_in_place(accumulate, kernel, rules):
    report = conform(SimpleNamespace(DEVICE="cpu", accumulate=kernel))
    assert {outcome.failure.rule for outcome in report.failures} == rules


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("accumulate", {}, "must be what lowbit.op gives"),
        (ops.linear, {}, "cannot be replaced"),
        (None, {"count": 0}, "count is 0"),
        (None, {"axes": {"y": "rows"}}, "'y' is not among the parameters, total, x"),
        (None, {"tiled": {"total x": 0}}, "needs plain"),
    ],
)
def test_cases_that_cannot_work_are_refused(accumulate, op, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_cases(op or accumulate, print, print, **options)


def test_a_plugin_that_cannot_be_imported_gets_its_cause(tmp_path):
    with pytest.raises(ValueError, match="there is no plugin"):
        conform("ref", plugin=tmp_path / "plugin.py")
    (tmp_path / "plugin.py").write_text("import lowbit\nlowbit.register_format('cb3')")
    with pytest.raises(ValueError, match=r"must be a BlockFormat. \(plugin.py, line 2\)"):
        conform("ref", plugin=tmp_path / "plugin.py")
