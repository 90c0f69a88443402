import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from lowbit.bench import compile_ahead, linear, metal, peer_bitsandbytes, peer_ggml, plain_torch
from lowbit.bench.results import Options, Row
from lowbit.bench.suites import SUITES, Job, jobs_for
from lowbit.bench.targets import TARGETS
from lowbit.cli import app
from lowbit.triton_kernels.launch import H100
from lowbit.triton_kernels.runtime.plan import OVERRIDES

COMMAND = sys.modules["lowbit.cli.bench"]


def test_the_jobs_hold_each_case_once_and_only_the_peers_that_are_needed():
    jobs = jobs_for(TARGETS, None)
    options = {(job.suite, *job.options.formats, *job.options.groups): job.options for job in jobs}
    assert len(options) == len(jobs)
    assert options["linear", "q5_k"].rows == [1, 4, 16, 64, 512, 4096]
    assert options["linear", "q2_k"].rows == [1, 16]
    assert [options["linear", format].wants("ggml") for format in ("q4_0", "q2_k")] == [True, False]
    assert [options["attention", group].wants("FlexAttention") for group in ("causal", "decode")] == [True, False]


@pytest.fixture
def run_targets(cpu_as_gpu, monkeypatch, tmp_path):
    """`lowbit bench --targets` for these targets, without ggml and bitsandbytes."""
    monkeypatch.setattr(COMMAND, "_device", lambda suites: "cuda")
    monkeypatch.setattr(COMMAND, "_versions", lambda ggml: {"card": "stand-in"})
    monkeypatch.setattr(compile_ahead, "compile_ahead", lambda gpu, batches: None)
    monkeypatch.setattr(peer_bitsandbytes, "can_decode", lambda format: False)

    def run(targets):
        monkeypatch.setattr(COMMAND, "TARGETS", targets)
        files = ["--json", str(tmp_path / "bench.json"), "--plot", str(tmp_path / "speed.png")]
        result = CliRunner().invoke(app, ["bench", "--targets", *files], catch_exceptions=False)
        return result, json.loads((tmp_path / "bench.json").read_text())

    return run


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_suites_give_what_the_targets_ask_for(run_targets, tmp_path):
    targets = [replace(target, kinds=target.kinds[:1]) for target in TARGETS if max(target.rows) <= 1]
    result, report = run_targets(targets)
    assert result.exit_code == 0, result.output
    for target, verdict in zip(targets, report["targets"], strict=True):
        absent = {"ggml", "bitsandbytes", "llama.cpp"} & {*target.peers}
        assert verdict["status"] == ("not measured" if absent else "met" if target.ratio <= 1 else "missed"), target
    assert report["version"] == 1
    assert {Row(**row).op for row in report["rows"]} == {target.op for target in TARGETS} - {"long_context"}
    assert (tmp_path / "speed.png").stat().st_size


def test_a_wrong_result_costs_only_its_own_targets(run_targets, monkeypatch):
    monkeypatch.setattr(plain_torch, "softmax_topk", lambda logits, k: (torch.zeros(1, k), logits.topk(k).indices))
    targets = [next(t for t in TARGETS if t.op == op and t.rows == (1,)) for op in ("softmax_topk", "tail_rope")]
    result, report = run_targets(targets)
    assert result.exit_code == 1
    assert "eager router gave a wrong result" in result.output
    assert [verdict["status"] for verdict in report["targets"]] == ["not measured", "met"]


def test_ggmls_result_is_checked_and_its_time_is_kept(cpu_as_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(peer_ggml, "can_multiply", lambda *_: True)
    monkeypatch.setattr(peer_ggml, "time_linear", lambda _, x, w: (7.0, x @ linear.tk.dequantize(w).numpy().T))
    [row] = linear.run(Options(["q4_0"], [1], ggml=tmp_path))
    assert row.device_us["ggml"] == 7.0


def test_a_suite_runs_an_older_cards_kernels_when_asked(monkeypatch):
    seen = []
    monkeypatch.setattr(COMMAND, "_device", lambda suites: "cuda")
    monkeypatch.setattr(linear, "run", lambda options: seen.append(OVERRIDES.get().like.capability) or [])
    codes = [
        CliRunner().invoke(app, ["bench", "--suite=linear", f"--like={sm}"]).exit_code for sm in ("sm_86", "sm_90")
    ]
    assert (codes, seen, OVERRIDES.get().like) == ([0, 2], [86], None)


def test_an_unknown_case_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setattr(COMMAND, "_device", lambda suites: "cuda")
    result = CliRunner().invoke(app, ["bench", "--suite=peers", "--case=matmul"])
    assert (result.exit_code, "linear; experts" in result.output) == (2, True)


def test_compiling_ahead_fills_the_disk_cache(monkeypatch, tmp_path):
    """A thread stands in for the processes, which would take long to import torch."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_ahead, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    batches = Job("dequantize", Options(["q4_0"])).first_calls()
    compile_ahead.compile_ahead(H100, pickle.loads(pickle.dumps(batches)))
    assert [path.name for path in tmp_path.glob("*/*.cubin")] == ["dequantize_weights.cubin"]


def test_a_mac_imports_no_suite_that_needs_triton(monkeypatch):
    ran = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(metal, "run", lambda options: ran.append(options) or [])
    for suite in SUITES.keys() - {"metal"}:
        monkeypatch.setitem(sys.modules, f"lowbit.bench.{suite}", None)
    assert CliRunner().invoke(app, ["bench"], catch_exceptions=False).exit_code == 0
    assert len(ran) == 1
