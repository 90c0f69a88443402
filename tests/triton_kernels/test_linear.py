import pytest
import torch

from lowbit import FORMATS
from lowbit import triton_kernels as tk
from lowbit.arrays import to_torch
from lowbit.bench.weights import random_weights
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import map_arrays
from lowbit.conformance.profiles import profile_cases
from lowbit.triton_kernels.launch import A100, H100, compile_only, overriding
from lowbit.triton_kernels.matmul import slabs
from lowbit.triton_kernels.runtime import triton_private
from lowbit.triton_kernels.runtime.plan import Launch

KERNELS = ("cuda_cores", "few_rows", "clustered", "staged", "tiled", "slabs")


@pytest.mark.parametrize("format", FORMATS)
def test_every_decoder_compiles_without_moving_data_between_threads(format):
    with compile_only(A100) as kernels:
        tk.dequantize(random_weights(format, (16, 4096), "cpu"), torch.float16)
    assert [kernel.metadata.shared for kernel in kernels if kernel.name != "scatter_columns"] == [0]


def test_few_rows_has_a_tile_for_four_rows_of_unaligned_blocks():
    with compile_only(H100) as kernels, overriding(kernel="few_rows"):
        tk.linear(torch.empty(4, 512, dtype=torch.float16), random_weights("q5_1", (16, 512), "cpu"))
    assert [kernel.name for kernel in kernels] == ["matmul_few_rows"]


def test_row_counts_share_a_handful_of_kernels(monkeypatch):
    variants = set()
    monkeypatch.setattr(triton_private, "_kernels", {})
    monkeypatch.setattr(triton_private, "_compile", lambda launch, *key: variants.add(repr((launch.kernel, key[2]))))
    w = random_weights("q5_k", (64, 4096), "cpu")
    with compile_only(H100), overriding(weights=2**24):
        for m in range(1, 513):
            tk.linear(torch.empty(m, 4096, dtype=torch.bfloat16), w)
    assert 5 < len(variants) <= 11


def matmuls(steps):
    """The name of each matmul kernel that was planned, with "slabs" for the vendor's."""
    names = [step.kernel.__name__ if isinstance(step, Launch) else type(step).__name__ for step in steps]
    return [
        name.removeprefix("matmul_").replace("Gemm", "slabs") for name in names if name.startswith(("matmul", "Gemm"))
    ]


def test_the_default_cases_reach_every_kernel(steps):
    for recipe in profile_cases("quick", ["linear"]):
        with load_backend("triton").choosing_kernels(case := recipe()):
            tk.linear(**map_arrays(to_torch, case.arguments))
    assert set(matmuls(steps)) == {*KERNELS, "fp8"}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_can_be_forced(steps, kernel):
    with overriding(kernel=kernel):
        tk.linear(torch.empty(3, 256, dtype=torch.float16), random_weights("q4_k", (4, 256), "cpu"))
    assert matmuls(steps) == [kernel]


@pytest.mark.parametrize(("format", "k"), [("q5_k", 256), ("nf4", 24)])
def test_several_slabs_give_the_same_as_one(monkeypatch, device, format, k):
    w = random_weights(format, (1100, k), device)
    x, bias = torch.eye(k, device=device).repeat(6, 1)[:130], torch.arange(1100.0, device=device)
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 400 * k)
    assert torch.equal(tk.linear(x, w, bias), tk.dequantize(w).T.repeat(6, 1)[:130] + bias)


@pytest.mark.parametrize(
    "layout",
    [
        lambda a: a.T.contiguous().T,
        lambda a: torch.nn.functional.pad(a, (1, 2))[:, 1:-2],
        lambda a: a.repeat_interleave(2, 1)[:, ::2],
    ],
    ids=["transposed", "within wider rows", "every other column"],
)
def test_slabs_take_any_layout_and_ignore_what_out_held(monkeypatch, device, layout):
    w, x = random_weights("q5_k", (300, 256), device), torch.eye(256, device=device)[:130]
    out, expected = layout(torch.full((130, 300), torch.nan, device=device)), tk.dequantize(w).T[:130]
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 128 * 256)
    assert torch.equal(tk.linear(layout(x), w, out=out), expected)
    assert torch.equal(tk.linear(x[7].expand(130, -1), w, out=out), expected[7].expand(130, -1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_bias_is_never_left_to_cublas(steps, dtype):
    """The CPU's stand-in for cuBLAS rounds once, so only the choice of kernel can show this without a GPU."""
    x, w = torch.empty(4000, 4096, dtype=dtype), random_weights("q5_k", (512, 4096), "cpu")
    tk.linear(x, w)
    tk.linear(x, w, x[0, :512])
    assert matmuls(steps) == ["slabs", "staged"]
