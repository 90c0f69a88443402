import json

import numpy as np
import pytest
from typer.testing import CliRunner

import lowbit
from lowbit import ref
from lowbit.cli import app
from lowbit.conformance.draw import Draw
from lowbit.conformance.packed import draw_weights

QUICK = ("--backend", "ref", "--op", "dequantize", "--format", "q5_k")


def conform(*arguments):
    return CliRunner().invoke(app, ["conform", "--jobs", "0", "--no-shrink", *map(str, arguments)])


@pytest.fixture
def model(tmp_path):
    tensors = {
        "down\x1b[2J[red]\nPASS": draw_weights(Draw(0, "file", "q5_k", 0), (40, 256), "typical"),
        "embedding": draw_weights(Draw(0, "file", "q8_0", 0), (3, 64), "typical"),
        "norm": np.ones(8, np.float32),
    }
    lowbit.save_gguf(tmp_path / "model.gguf", tensors)
    return tmp_path / "model.gguf"


def test_a_pass_exits_with_0_and_says_how_each_backend_ran(tmp_path):
    result = conform("--op", "dequantize", "--format", "q5_k", "--cases", 2, "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["passed"], len(report["outcomes"])) == (1, True, 8)
    lines = [line.split("┃") for line in result.output.splitlines() if line.startswith("┃")]
    headings = [" ".join("".join(cells).split()) for cells in zip(*lines)]  # they wrap in a narrow terminal
    for outcome in report["outcomes"]:
        assert f"{outcome['backend']} ({outcome['how']})" in headings


def test_a_failure_exits_with_1_and_names_the_element(monkeypatch):
    monkeypatch.setattr(ref, "linear", lambda x, w, bias=None, right=ref.linear: right(x, w, bias) * 1.03)
    result = conform("--backend", "ref", "--op", "linear", "--format", "q5_k", "--cases", 3)
    assert result.exit_code == 1
    assert "FAIL linear q5_k, ref" in result.output
    assert "result[" in result.output


def test_a_run_in_which_every_case_is_skipped_does_not_pass():
    result = conform("--backend", "metal", "--op", "quantize", "--format", "q6_k", "--cases", 1)
    assert result.exit_code == 1
    assert "nothing was checked" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "gemm"], "--op is 'gemm', but must be one of a"),
        (["--format", "q7_k"], "--format is 'q7_k', but must be one of q4_0,"),
        (["--format", "mine"], "pass its file as --plugin"),
        (["--backend", "cuda"], "ref, triton"),
        (["--cases", "0"], "--cases"),
        (["--profile", "huge"], "must be one of quick, full, soak, large"),
        (["--profile", "large", "--cases", "2"], "chooses its own cases"),
        (["--cases", "1000000"], ",000,000 cases, but a run takes at most 1,000,000"),
        (["--mutants", "--backend", "ref"], "--mutants goes only with"),
        (["--failures", __file__], "must be a folder"),
        (["--op", "tail_rope", "--format", "q5_k"], "nothing to check"),
        (["--json", "no/such/folder/report.json"], "cannot be written"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message):
    result = conform(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_a_file_is_checked_and_what_was_skipped_is_listed(model):
    result = conform("--weights", model, "--format", "q5_k", "--cases", 2)
    assert result.exit_code == 0, result.output
    assert "Skipped 1 q8_0 (not in --format): embedding." in result.output
    assert "Skipped 1 float32 (not quantised): norm." in result.output
    assert "a sample: 16 rows of each tensor" in result.output


@pytest.mark.parametrize("format", ["q8_0", "q5_k"], ids=["skipped", "failed"])
def test_a_name_in_a_file_stays_text(format, model, monkeypatch):
    monkeypatch.setattr(ref, "linear", lambda x, w, bias=None, right=ref.linear: right(x, w, bias) * 1.03)
    result = conform("--weights", model, "--format", format, "--backend", "ref", "--op", "linear", "--cases", 1)
    assert r"down\x1b[2J[red]\nPASS" in result.output


def test_a_file_with_nothing_to_check_is_a_wrong_call(model):
    result = conform("--weights", model, "--format", "q2_k")
    assert result.exit_code == 2
    assert "nothing to check" in result.output


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(b"<html>Not found</html>" * 9), "not a GGUF file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "embedding"),
    ],
    ids=["missing", "empty", "not GGUF", "truncated"],
)
def test_a_bad_file_gives_one_line(model, damage, message):
    damage(model)
    result = conform("--weights", model, *QUICK)
    assert result.exit_code == 2
    [line] = result.output.splitlines()
    assert str(model) in line
    assert message in line
