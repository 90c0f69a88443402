"""Runs the manual's Python code on tiny stand-in files, and follows its links."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lowbit.nn
from lowbit import ref
from lowbit.conformance import conform

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("papers/*.md")), ROOT / "notebooks" / "README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def name_of(page):
    return str(page.relative_to(ROOT))


def python_blocks(page):
    """Each is padded so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    blocks = (block for block in FENCED.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with the files that the manual names."""
    folder = tmp_path_factory.mktemp("manual")
    torch.manual_seed(0)
    matrix = torch.randn(8, 256).numpy()
    dense = {"blk.0.ffn_down.weight": matrix.astype("bfloat16"), "blk.0.ffn_norm.weight": matrix[0]}
    lowbit.save_gguf(folder / "model.BF16.gguf", dense)
    lowbit.save_gguf(folder / "model.Q5_K_M.gguf", {"blk.3.ffn_down.weight": ref.quantize(matrix, "q5_k")})
    llama = runpy.run_path(str(ROOT / "tests" / "nn" / "conftest.py"))["build"]("llama", packed=True)
    template = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    lowbit.save_gguf(folder / "model.Q4_K_M.gguf", llama.tensors, llama.metadata | template)
    # All the projections have one shape, so that a search compiles once.
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=llama.dense.config.vocab_size, **sizes)).save_pretrained(
        folder / "my-model"
    )
    lowbit.nn.load_tokenizer(folder / "model.Q4_K_M.gguf").save_pretrained(folder / "my-model")
    # A folder that exists comes before the Hub's repository of that name.
    for hub_id in ("HuggingFaceTB/SmolLM2-135M-Instruct", "bartowski/SmolLM2-135M-Instruct-GGUF"):
        (folder / hub_id).parent.mkdir()
        (folder / hub_id).symlink_to(folder / "my-model")
    (folder / "my-model" / "SmolLM2-135M-Instruct-Q4_K_M.gguf").symlink_to(folder / "model.Q4_K_M.gguf")
    return folder


@pytest.mark.parametrize("page", [page for page in MANUAL if python_blocks(page)], ids=name_of)
def test_the_code_of_a_page_runs(page, stand_ins, device, monkeypatch, capsys, register):
    blocks = python_blocks(page)
    if any("triton_kernels" in block for block in blocks):
        pytest.importorskip("triton")
    monkeypatch.chdir(stand_ins)
    names = {}
    for block in blocks:
        exec(compile(block.replace('"cuda"', repr(device)), page, "exec"), names)
    if shown := re.findall(r"print\(.*\)\n *# (.*)", "".join(blocks)):  # a comment under a print is its output
        assert capsys.readouterr().out.splitlines() == shown


def test_the_guides_kernel_fails_as_shown_and_passes_once_fixed(tmp_path):
    pytest.importorskip("triton")
    blocks = [block[2] for block in FENCED.finditer((ROOT / "docs" / "check_a_kernel.md").read_text(encoding="utf-8"))]
    kernel, _, shown, fix, _ = blocks

    def report(name, source):
        (tmp_path / name).write_text(source)
        return conform(SimpleNamespace(**runpy.run_path(tmp_path / name)), cases=8, failures=tmp_path)

    clue = re.search(r"clues +(.*)", shown)[1]
    assert clue in str(report("wrong.py", kernel).explanations()[0])
    assert report("fixed.py", kernel.replace("    swiglu_kernel[", fix + "    swiglu_kernel[")).passed


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert not list(filter(is_broken, re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))))


def test_the_notes_cite_every_source_and_no_other():
    notes = re.sub(r"`.*?`", "", "\n".join(map(prose, ROOT.glob("papers/*.md"))))
    cited = {key for keys in re.findall(r"\[([a-z0-9; ]+)\](?!\()", notes) for key in keys.split("; ")}
    assert cited == set(re.findall(r"^@\w+\{(\w+),", (ROOT / "papers" / "references.bib").read_text(), re.M))
