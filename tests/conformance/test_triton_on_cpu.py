"""A Triton kernel as its tutorials write one, with no GPU."""

from types import SimpleNamespace

import pytest
import torch

from lowbit import ref
from lowbit.arrays import to_torch
from lowbit.conformance import conform

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.autotune([triton.Config({"BLOCK": 4096}, num_warps=8), triton.Config({"BLOCK": 128})], key=["size"])
@triton.heuristics({"WHOLE": lambda arguments: arguments["size"] % arguments["BLOCK"] == 0})
@triton.jit
def copy(x, y, size, SIGN: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, SIGN * tl.load(x + i, (i < size) | WHOLE), (i < size) | WHOLE)


@triton.jit
def in_ptx(x, y, size, SIGN: tl.constexpr):
    tl.store(y, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tl.load(x)], tl.float32, True, 1))


def check(kernel, sign=1, extra=0):
    def dequantize(w, out_dtype, rows=None):
        x = to_torch(ref.dequantize(w, rows=rows))
        y = torch.empty_like(x, dtype=out_dtype)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta.get("BLOCK", 4096)),)](x, y, size=x.numel() + extra, SIGN=sign)
        return y

    return conform(SimpleNamespace(DEVICE="cpu", dequantize=dequantize), format="q8_0", cases=3)


def test_an_ordinary_launch_is_interpreted():
    run = triton.JITFunction.run
    assert (check(copy).passed, check(copy, sign=-1).passed) == (True, False)
    assert triton.JITFunction.run is run


def test_a_stray_access_names_its_line():
    assert "copy loads outside its tensors. (test_triton_on_cpu.py, line 21)" in check(copy, extra=1).explanations()[0]


def test_what_the_interpreter_lacks_is_not_blamed_on_the_kernel():
    report = check(in_ptx)
    assert (report.passed, report.failures) == (False, [])
    assert "needs a GPU" in report.skips()[0]
