"""A few of the calls of `scripts/compile_cards.py`, which compiles them all."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch

from lowbit import triton_kernels as tk
from lowbit.bench.weights import random_weights
from lowbit.triton_kernels.launch import A100, CARDS, H100, compile_only, overriding

BF16 = torch.bfloat16


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("compile_cards")


@pytest.mark.parametrize(
    ("card", "op", "arguments"),
    [
        ("sm_80", "linear", ("q5_k", 4)),
        ("sm_80", "expert_linear", ("q4_k", 1)),
        ("sm_80", "plain_call", ("write_pages", "")),
        ("sm_89", "attention", (1, 256, BF16, BF16)),
        ("sm_90", "linear", ("q5_k", 64)),
        ("sm_120", "attention", (1024, 256, BF16, BF16)),
    ],
)
def test_kernels_compile_and_fit(script, card, op, arguments):
    assert script.compile_call(CARDS[card], partial(getattr(script, op), *arguments))


def test_a_kernel_that_does_not_fit_is_reported(script, monkeypatch):
    monkeypatch.setitem(CARDS, "sm_80", A100._replace(shared_memory=1024))
    passed, line = script.report(("sm_80", partial(script.linear, "q5_k", 4)))
    assert not passed
    assert "matmul_few_rows needs" in line


def test_the_calls_reach_every_kernel_that_other_cards_run(script, steps):
    with compile_only(A100):
        for call in script.calls_for(A100):
            call()
    launched = {step.kernel.__name__ for step in steps if hasattr(step, "kernel")}
    assert {name for name in launched if name.startswith(("matmul", "attention"))} == {
        *(f"matmul_{name}" for name in ("cuda_cores", "few_rows", "tiled", "fp8")),
        *(f"attention_{name}" for name in ("portable", "paged")),
    }


@pytest.mark.parametrize(("card", "like"), [(H100, CARDS["sm_86"]), (CARDS["sm_100"], None)], ids=["sm_86", "sm_100"])
def test_tiled_decodes_its_weights_into_the_registers_of_mma(script, card, like):
    with compile_only(card) as kernels, overriding(like=like):
        script.linear("q4_0", 16)
    ptx = kernels[-1].asm["ptx"]
    assert "mma.sync" in ptx
    assert "st.shared" not in ptx[ptx.index("cvt.rn.bf16x2") : ptx.rindex("mma.sync")]


def test_sm_89_does_not_round_to_fp8_through_float16():
    with compile_only(CARDS["sm_89"]) as kernels:
        tk.linear(torch.empty(4, 256), random_weights("q8_0", (16, 256), "cpu"), activations="fp8")
    assert kernels[0].name == "round_operands"
    assert ".f16.f32" not in kernels[0].asm["ptx"]
