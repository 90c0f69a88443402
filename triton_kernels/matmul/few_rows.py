"""Up to 8 rows of 16-bit x against integer codes, on the tensor cores.

The codes themselves are the `mma` operand and the scales multiply its result, so no weight is rounded. A program takes
16 rows of w and its warps share out k, with no shared memory and no barrier in the loop.

In an `mma`, lanes work in quads: quad `g` of a warp holds rows `g` and `g + 8` of w, and token `g` of x. The order of k
within a product is free, so each lane supplies the run that it loaded, and the reshapes here only rename registers.
"""


import torch
import triton
import triton.language as tl

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.conversions import bytes_under
from lowbit.triton_kernels.formats.registers import load_run
from lowbit.triton_kernels.formats.runs import SPAN, Place
from lowbit.triton_kernels.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.launch import cdiv, launch
from lowbit.triton_kernels.matmul.operands import SHRINK, SHRUNK_TOP, Output, aligned_rows, store, token_at

MOST_TOKENS = 8
TUNE = {"maxnreg": 128}


def multiply(x: torch.Tensor, w: QuantizedTensor, out: Output) -> None:
    (n, k), x = w.shape, aligned_rows(x)
    warps = TUNE.get("warps") or (8 if n <= 8192 and k >= 2048 else 4)
    launch(
        _multiply, (cdiv(n, 16),), x.device, x, packed(w, k), out, x.stride(0), len(x), n,
        F=decoder(w.format, k, 256 * warps), WARPS=warps, num_warps=warps, num_stages=1,
        maxnreg=TUNE["maxnreg"],  # left to itself, ptxas saves registers by delaying the loads
    )  # fmt: skip


@triton.jit(do_not_specialize=["m", "n"])
def _multiply(
    x: tl.tensor,
    w: tl.tuple,
    out: Output,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    F: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    LENGTH: tl.constexpr = F.sub_block_size // 4  # a quad covers one sub-block
    # A code q enters the product as (BIAS + q) * UNIT.
    TOP: tl.constexpr = 0x64 if DTYPE == tl.float16 else SHRUNK_TOP
    BIAS: tl.constexpr = 1024 if DTYPE == tl.float16 else 128
    UNIT: tl.constexpr = 1.0 if DTYPE == tl.float16 else SHRINK

    wait_for_previous_kernel(PDL)
    thread = tl.arange(0, 32 * WARPS)[:, None, None]
    warp, quad, column = thread // 32, thread // 4 % 8, thread % 4 * LENGTH
    first_row = tl.program_id(0) * 16
    row = tl.minimum(first_row + quad + 8 * tl.arange(0, 2)[None, :, None], n - 1).to(tl.int64)
    x += tl.minimum(quad, m - 1).to(tl.int64) * x_stride + column
    # The negated code of a zero weight. It poses as a load, since a constant would be rebuilt before every mma.
    zero_codes = tl.load(w.data.to(tl.pointer_type(tl.int32)) + row + tl.arange(0, LENGTH // 4), n < 0, F.zero * 0x01010101)
    minus_zero = _as_weight_operand(bytes_under(zero_codes, TOP | 0x80, DTYPE))

    scaled, lowered = tl.zeros((WARPS, 16, 8), tl.float32), tl.zeros((WARPS, 16, 8), tl.float32)
    for first_span in range(0, tl.cdiv(w.k, SPAN), WARPS):
        span = first_span + warp
        for STEP in tl.static_range(0, SPAN, F.sub_block_size):
            run = F.read(w, Place(row, span, column, STEP, LENGTH), F)
            start = span * SPAN + STEP
            inputs = _as_input_operand(load_run(x + start, LENGTH, LENGTH, start < w.k if F.overhang else None))
            offset = tl.dot(minus_zero, inputs)  # −(BIAS + zero) · UNIT · Σ x
            if F.has_minimum:
                lowered += _per_row(run.minimum) * offset
            scaled += _per_row(run.scale) * tl.dot(_as_weight_operand(bytes_under(run.codes, TOP, DTYPE)), inputs, offset)

    token = token_at(tl.arange(0, 8)[None, :], m, None)
    store(out, tl.sum(scaled + lowered * (1 / BIAS), 0) * (1 / UNIT), token, first_row + tl.arange(0, 16)[:, None], n)


@triton.jit
def _as_weight_operand(runs: tl.tensor) -> tl.tensor:
    """[threads, 2 rows, length] as [warps, 16 rows, k]. Another order of k would be right too, but costs moves."""
    WARPS: tl.constexpr = runs.shape[0] // 32
    STEPS: tl.constexpr = runs.shape[2] // 4
    # (warp, quad, lane, row, half, step, 2) becomes (warp, row, quad) by (step, lane, half, 2).
    return runs.reshape(WARPS, 8, 4, 2, 2, STEPS, 2).permute(0, 3, 1, 5, 2, 4, 6).reshape(WARPS, 16, 16 * STEPS)


@triton.jit
def _as_input_operand(runs: tl.tensor) -> tl.tensor:
    """[threads, 1, length] as [warps, k, 8 tokens], with k in the order of `_as_weight_operand`."""
    WARPS: tl.constexpr = runs.shape[0] // 32
    STEPS: tl.constexpr = runs.shape[2] // 4
    return runs.reshape(WARPS, 8, 4, 2, STEPS, 2).permute(0, 4, 2, 3, 5, 1).reshape(WARPS, 16 * STEPS, 8)


@triton.jit
def _per_row(values: tl.tensor) -> tl.tensor:
    """[threads, 2 rows, 1] spread over the accumulator [warps, 16 rows, 8 tokens], of which a lane holds two tokens."""
    WARPS: tl.constexpr = values.shape[0] // 32
    return values.broadcast_to(32 * WARPS, 2, 2).reshape(WARPS, 8, 4, 2, 2).permute(0, 3, 1, 2, 4).reshape(WARPS, 16, 8)
