"""GEMV on the CUDA cores, for one row of x or a few in float32. No weight is rounded."""

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.conversions import bytes_under
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.registers import load_run
from lowbit.triton_kernels.formats.runs import SPAN, Place, Run, paired_column
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    PRESCALE,
    PRESCALED_TOP,
    Output,
    Routing,
    aligned_rows,
    matrix_for,
    own_data,
    row_of_x,
    store,
    tile_count,
    token_at,
)
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start, prefetch_rows, side_by_side, wait_for_x
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 4


def multiply(
    plan: Plan,
    x: Buffer,
    w: QuantizedTensor,
    out: Output,
    tokens: int,
    tile_name: str,
    overlap: bool,
    routing: Routing = NO_ROUTING,
    follows: bool = False,
    leads: bool = False,
) -> None:
    """A tile has `tokens` rows of x, 1 or MAX_TOKENS. With `overlap` it prefetches, and lets the next kernel start."""
    m, (n, k), x = out.y.shape[0], w.shape[-2:], aligned_rows(plan, x)
    tile = tiles_for(plan.gpu.capability)[tile_name]
    rows, threads, token_tiles = tile["rows"], tile["threads"], tile_count(m, tokens, routing)
    plan.launch(
        matmul_cuda_cores, (cdiv(n, rows) * token_tiles,),
        x, packed(plan, w, k), out, routing, x.strides[0], m, n, token_tiles,
        F=decoder(w.format, k, 32 * threads), TOKENS=tokens, ROWS=rows, THREADS=threads, OVERLAP=overlap,
        **side_by_side(plan, follows, leads), num_warps=threads // 32,
    )  # fmt: skip


@triton.jit(do_not_specialize=["m", "n"])
def matmul_cuda_cores(
    x: tl.tensor,
    w: tl.tuple,
    out: Output,
    routing: Routing,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    token_tiles: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
    FOLLOWS: tl.constexpr,
    LEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes ROWS rows of w. Its threads divide k, eight to a span, and each decodes two runs of 16."""
    PER_LOAD: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    w = Weights(w.k, own_data(w, out, tl.program_id(0) // token_tiles * ROWS, F), w.code, w.sides)
    if PDL and OVERLAP:
        prefetch_rows(w, tl.program_id(0) // token_tiles * ROWS, 0, n, F, ROWS, THREADS // 8, THREADS)
    wait_for_x(PDL, FOLLOWS, LEADS)
    first_row, position = tl.program_id(0) // token_tiles * ROWS, tl.program_id(0) % token_tiles * TOKENS
    matrix, k = matrix_for(position, m, n, w.k, routing)
    thread = tl.arange(0, THREADS)[:, None, None]
    row = matrix + tl.minimum(first_row + tl.arange(0, ROWS)[None, :, None], n - 1) + tl.zeros_like(thread)
    x += row_of_x(token_at(position + tl.arange(0, TOKENS)[None, :, None], m, routing), routing) * x_stride
    column = paired_column(thread % 8, F.partner)

    acc = tl.zeros((THREADS, ROWS, TOKENS), tl.float32)
    for first_span in range(0, tl.cdiv(k, SPAN), THREADS // 8):
        if OVERLAP:
            let_next_kernel_start((first_span + THREADS // 8) * SPAN >= k, PDL)
        span = first_span + thread // 8
        for STEP in tl.static_range(0, 2 * F.partner, F.partner):
            run = F.read(w, Place(row, span, column, STEP, 16), F)
            start = (span * (SPAN // 16) + column // 16) * 16 + STEP
            inputs = load_run(x + start, 16, PER_LOAD, start < k if F.overhang else True)
            acc += _prescaled_dot(run, inputs, F)

    token = token_at(position + tl.arange(0, TOKENS)[None, :], m, routing)
    store(out, tl.sum(acc, 0) * (1 / PRESCALE), token, first_row + tl.arange(0, ROWS)[:, None], n)
    wait_for_previous_kernel(PDL and FOLLOWS)


@triton.jit
def _prescaled_dot(run: Run, x: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """PRESCALE · Σ weight · x, as [threads, rows, tokens]. The scale and the minimum are applied to the sums."""
    inputs = x.reshape(x.shape[0], 1, x.shape[1], 16).to(tl.float32)
    if F.small_codes:
        biased, inputs_sum = bytes_under(run.codes, PRESCALED_TOP, tl.float32), tl.sum(inputs * PRESCALE, 3)
        if x.dtype == tl.float32:
            dot = _dot(biased - (128.0 + F.zero) * PRESCALE, inputs)
        else:  # saves an instruction for each weight; the cancellation error is below 16-bit input precision
            dot = _dot(biased, inputs) - (128.0 + F.zero) * inputs_sum
        return run.scale * dot - run.minimum * inputs_sum if F.has_minimum else run.scale * dot
    else:
        product = run.scale * _dot(run.codes, inputs * PRESCALE)
        return product - run.minimum * tl.sum(inputs * PRESCALE, 3) if F.has_minimum else product


@triton.jit
def _dot(codes: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sum(codes.reshape(codes.shape[0], codes.shape[1], 1, 16) * x, 3)
