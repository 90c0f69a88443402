import re
import shutil
from pathlib import Path

import pytest
import torch
from gguf_cases import tiny_model, tiny_tokenizer
from typer.testing import CliRunner

import lowbit.nn
from lowbit import load_gguf, ptq
from lowbit.cli import app
from lowbit.cli.models import read_text
from lowbit.ptq import outputs, sources

TEXT = "".join(f"the {number * 7919 % 1000} theme é\n" for number in range(220)).strip()
CHOICE = "--format iq4_nl,q8_0"  # each format takes seconds to compile


def run(arguments):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


def divergence(output):
    return float(re.search(r"KL divergence (\S+)", output)[1])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantize")
    model = tiny_model("qwen3", head_dim=16, intermediate_size=64, num_key_value_heads=4).bfloat16()
    model.save_pretrained(folder / "model")
    tiny_tokenizer("qwen3").save_pretrained(folder / "model")
    lowbit.nn.to_gguf(model, folder / "dense.gguf", tokenizer=folder / "model")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    (folder / "short.txt").write_text("Too short.")
    (folder / "latin.txt").write_text(TEXT, encoding="latin-1")
    (folder / "wide.txt").write_text("No byte-order mark.", encoding="utf-16-le")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_calibration_on_like_text_lowers_the_divergence_within_the_same_size():
    status, output = run(f"quantize model out.gguf --size 60kB {CHOICE} --calibration text.txt --save-imatrix i.gguf")
    assert status == 0
    assert 57_000 < Path("out.gguf").stat().st_size <= 60_000
    assert f"{Path('out.gguf').stat().st_size:,} bytes" in output and "model.layers.*.mlp.up_proj" in output
    assert {entry.format for entry in load_gguf("out.gguf").entries.values()} == {"float32", "iq4_nl", "q8_0"}
    assert lowbit.nn.load_tokenizer("out.gguf").chat_template == tiny_tokenizer("qwen3").chat_template

    assert run(f"quantize model plain.gguf --size 60000 {CHOICE}")[0] == 0
    assert run(f"quantize model weighted.gguf --size 60000 {CHOICE} --imatrix i.gguf")[0] == 0
    assert Path("weighted.gguf").read_bytes() != Path("plain.gguf").read_bytes()
    calibrated, plain = (run(f"compare {name}.gguf model --text text.txt --tokens 512")[1] for name in ("out", "plain"))
    assert divergence(output) == pytest.approx(divergence(calibrated), rel=0.3)
    assert divergence(calibrated) < 0.7 * divergence(plain)


def test_a_gguf_source_gives_the_same_tensors_as_its_folder_and_a_misfit_is_named():
    for source, name in (("model", "a.gguf"), ("dense.gguf", "b.gguf")):
        status, output = run(f"quantize {source} {name} --format Q4_K")
        assert status == 0 and "0-1 iq4_nl 4.50 0.00 q4_k does not fit a width of 64" in output
    first, second = load_gguf("a.gguf"), load_gguf("b.gguf")
    for name in first:
        ours, theirs = (getattr(file[name], "arrays", {"data": file[name]})["data"] for file in (first, second))
        assert ours.tobytes() == theirs.tobytes()


def test_a_folder_takes_any_format_and_keeps_to_its_size():
    assert run("quantize dense.gguf packed --size 120000 --format nf4,q8_0")[0] == 0
    assert sum(file.stat().st_size for file in Path("packed").iterdir()) <= 120_000
    model = lowbit.nn.from_pretrained("packed")
    assert model.lm_head.packed.data is model.model.embed_tokens.packed.data
    assert 0 < divergence(run("compare packed model --text text.txt --tokens 64")[1]) < 0.1


def test_a_loaded_model_with_experts_keeps_to_its_bits():
    model = tiny_model("qwen3moe", num_hidden_layers=1, moe_intermediate_size=64, num_key_value_heads=4)
    options = {"formats": ["iq4_nl", "q8_0"], "text": TEXT, "tokenizer": tiny_tokenizer("qwen3moe")}
    report = ptq.quantize(model, "out.gguf", bits=6, **options)
    assert 5.8 < report.bits <= 6 and 0 < report.held_out.kl_divergence < 0.01
    assert report.layers["model.layers.0.mlp.experts.down_proj"].shape == (6, 64, 64)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(lowbit.nn.from_gguf("out.gguf")(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model out.gguf", "give bits, a size, or one format"),
        ("model out.gguf --bits 5 --size 1GB", "not both"),
        ("model out.gguf --bits nan", "must be above 0"),
        ("model out.gguf --bits 3", "takes 4.5 bits for each weight"),
        ("model out.gguf --size 4,5GB", "must be a number of bytes"),
        ("model out.gguf --format nf4", "cannot hold nf4"),
        ("model out.gguf --format q9", "must be one of"),
        ("model out.gguf --format Q4_K_M", "a preset of llama.cpp"),
        ("model out.gguf --bits 5 --device nothing", "torch cannot use"),
        ("model out.gguf --bits 5 --calibration short.txt", "needs at least 2048"),
        ("model out.gguf --bits 5 --calibration latin.txt", "Save the text as UTF-8"),
        ("model out.gguf --bits 5 --calibration wide.txt", "NUL"),
        ("model out.gguf --bits 5 --calibration missing.txt", "No such file"),
        ("model out.gguf --bits 5 --calibration text.txt --save-imatrix dense.gguf", "not an importance file"),
        ("model dense.gguf --bits 5 --imatrix dense.gguf", "both the output and the importance file"),
        ("model missing/out.gguf --bits 5", "folder is missing"),
        ("model model --bits 5", "new or empty"),
        ("model text.txt --bits 5", "new or empty"),
        ("dense.gguf ./dense.gguf --bits 5", "the file that the model came from"),
        ("missing.gguf out.gguf --bits 5", "no such file"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_no_file(arguments, message):
    before = contents(".")
    status, output = run(f"quantize {arguments}")
    assert status == 2 and message in output
    assert contents(".") == before


def test_a_quantised_source_is_refused():
    run("quantize model out.gguf --format q8_0")
    assert "quantised already" in run("quantize out.gguf again.gguf --bits 5")[1]


@pytest.mark.parametrize("output", ["dense.gguf", "packed"])
def test_an_interrupted_run_leaves_the_files_as_they_were(output, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = contents(".")
    monkeypatch.setattr(outputs.Export, "_converted", interrupt)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ptq.quantize("model", output, formats="q8_0")
    assert contents(".") == before


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_is_the_same_however_it_was_saved(encoding, newline):
    Path("saved.txt").write_text(f"{TEXT}\n", encoding=encoding, newline=newline)
    assert read_text(Path("saved.txt")) == TEXT


def test_held_out_windows_are_never_calibrated_on_and_both_span_the_text():
    seen, held_out = sources.split_text(tiny_model("qwen3"), torch.arange(2, 100_000), None, 4096)
    assert seen.shape == (64, 64) and held_out.shape == (32, 64)
    assert not torch.isin(held_out, seen).any()
    assert all(each.min() < 5000 and each.max() > 95_000 for each in (seen, held_out))


def test_compare_refuses_models_with_other_tokens():
    shutil.copytree("model", "other")
    tiny_tokenizer("gemma3").save_pretrained("other")
    assert run("compare model other --text text.txt") == (
        2,
        "error: the two models cut the text into different tokens, so their predictions cannot be compared.",
    )
