"""`scripts/figures.py`, which writes the manual's tables."""

import json
import runpy
from pathlib import Path

import pytest

from lowbit.bench.results import Row, to_json

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "figures.py"))


def step(ours, theirs, case="step, batch 16"):
    return Row("decode", case, "llama-3-8b", {"lowbit": ours, "llama.cpp": theirs})


@pytest.mark.parametrize("page", SCRIPT["PAGES"], ids=lambda page: page.name)
def test_the_tables_are_those_of_the_committed_report(page):
    text = page.read_text(encoding="utf-8")
    assert SCRIPT["MARKED"].search(text)
    assert SCRIPT["rewritten"](page) == text, "Run python scripts/figures.py."


def test_the_last_report_of_a_case_counts(tmp_path):
    reports = {
        "old": [step(1, 1), step(50_000, 25_000, "prompt of 512")],
        "new": [step(4000, 6000), step(2500, 2500, "step, batch 1")],
    }
    for name, rows in reports.items():
        (tmp_path / name).write_text(json.dumps(to_json(rows, {})))
    rows = [Row(**row) for row in json.loads(SCRIPT["merge"]([tmp_path / name for name in reports]))["rows"]]
    assert SCRIPT["render"]("generate_headline", rows).splitlines()[2:] == [
        "| `generate`, tokens/s | 400 | 4,000 | 10,240 |",
        "| times as fast as llama.cpp | 1.00 | 1.50 | 0.50 |",
    ]


def test_shapes_enter_as_their_geometric_mean():
    times = {"8×8": {"lowbit": 1, "dense": 8}, "4×4": {"lowbit": 2, "dense": 1}}
    rows = [Row("4-bit linear", "q4_k, 1 row", shape, each) for shape, each in times.items()]
    assert SCRIPT["render"]("linear_headline", rows).splitlines()[2:] == ["| dense bfloat16 | 2.00 |"]


def test_a_cpu_time_stands_beside_its_own_peer(tmp_path):
    row = Row("cpu", "`load_gguf`", "one core", {"lowbit": 500_000, "gguf": 2_000_000})
    (tmp_path / "cpu").write_text(json.dumps(to_json([row], {})))
    rows = [Row(**row) for row in json.loads(SCRIPT["merge"]([tmp_path / "cpu"]))["rows"]]
    assert SCRIPT["render"]("cpu", rows).splitlines()[2:] == ["| `load_gguf`, beside gguf | 0.50 | 4.00 |"]


def test_another_cards_kernels_do_not_replace_this_ones(tmp_path):
    reports = {"own": ({}, 10), "other": ({"kernels for": "sm_86"}, 40)}
    for name, (versions, us) in reports.items():
        row = Row("linear", "q4_k, 1 row", "14336×4096", {"lowbit": us, "cuBLAS": 20}, format="q4_k", batch=1)
        (tmp_path / name).write_text(json.dumps(to_json([row], versions)))
    rows = [Row(**row) for row in json.loads(SCRIPT["merge"]([tmp_path / name for name in reports]))["rows"]]
    assert SCRIPT["render"]("formats", rows).splitlines()[2:] == ["| `q4_k` | 10.0 | 2.00 |"]
    assert SCRIPT["render"]("other_cards", rows).splitlines()[2:] == ["| sm_86 | 0.50 |"]
