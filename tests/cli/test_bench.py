import json

import pytest
import torch
from typer.testing import CliRunner

from lowbit.cli import app


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--suite", "matmul"], "--suite is 'matmul', but must be one of linear"),
        (["--rows", "1,0"], "--rows is '0', but must be a number from 1 to 65536"),
        (["--shape", "4096"], "--shape is '4096', but must be like 4096x4096"),
        (["--shape", "64x96", "--format", "q5_k"], "k must be a multiple of 256 for q5_k"),
        (["--model", "absent.gguf"], "must be a GGUF file or one of llama-3-8b"),
        (["--llama-cpp", "."], "does not hold llama-bench"),
        (["--plot", "speed.gif"], "must end in .png"),
        (["--case", "linear"], "needs exactly one --suite"),
        (["--targets", "--rows", "1"], "--targets has its own cases"),
        (["--plot", "speed.png", "--suite", "rope"], "--plot draws the linear suite"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_without_a_gpu_nothing_is_timed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    result = bench()
    assert result.exit_code == 2
    assert "needs a GPU" in result.output


@pytest.mark.gpu
def test_the_report_has_the_card_and_the_peers(tmp_path):
    path = tmp_path / "bench.json"
    result = bench("--suite", "linear", "--format", "q5_k", "--rows", "1", "--shape", "4096x4096", "--json", path)
    assert result.exit_code == 0, result.output
    report = json.loads(path.read_text())
    assert report["environment"]["card"] == torch.cuda.get_device_name()
    assert list(report["rows"][0]["device_us"]) == ["lowbit", "cuBLAS", "read floor"]


@pytest.mark.gpu
def test_a_folder_without_ggml_is_refused(tmp_path):
    result = bench("--ggml", tmp_path)
    assert result.exit_code == 2
    assert "libggml-base.so" in result.output
