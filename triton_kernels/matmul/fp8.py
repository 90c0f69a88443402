"""`activations="fp8"`: a kernel rounds the rows of x and of w to E4M3, and cuBLAS or a second one multiplies those."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.ops.linear import FP8_SUM_LENGTH
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.runs import SPAN, Place, decode, paired_column
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    matrix_for,
    row_of_x,
    store,
    tile_at,
    tile_count,
    token_at,
)
from lowbit.triton_kernels.ptx.intrinsics import pass_launch_on, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Gemm, Plan

TOKENS = ROWS = 128  # of x and of w in a tile
DEPTH = tl.constexpr(FP8_SUM_LENGTH)
THREADS = tl.constexpr(128)  # of `round_operands`. Each takes two runs of 16 in a step.


class Rounded(NamedTuple):
    """Rows of E4M3 bytes, padded with zeros to a multiple of DEPTH, and each row's scale."""

    codes: tl.tensor
    scales: tl.tensor


def multiply(plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, routing: Routing = NO_ROUTING) -> None:
    m, (n, k) = out.y.shape[0], w.shape[-2:]
    width, native = cdiv(k, DEPTH.value) * DEPTH.value, plan.gpu.capability >= 89 and not plan.interpreted
    x8, w8 = (_rounded(plan, rows, width) for rows in (x.shape[0], math.prod(w.shape[:-1])))
    F = decoder(w.format, k, 32 * THREADS.value)
    counts = x8.scales.size, w8.scales.size
    plan.launch(
        round_operands, (max(counts),), x, x.strides, packed(plan, w, k), x8, w8, *counts, width, F=F,
        NATIVE=native and plan.gpu.capability >= 90,  # for sm_89 Triton converts through float16, which rounds twice
    )  # fmt: skip
    if routing.experts is None and _suits_the_vendor(plan, out, k):
        plan.steps.append(Gemm(out.y, x8.codes, w8.codes, False, (x8.scales, w8.scales)))
        return
    token_tiles = tile_count(m, TOKENS, routing)
    plan.launch(
        matmul_fp8, (token_tiles * cdiv(n, ROWS),), x8, w8, out, routing, m, n, width, token_tiles,
        TOKENS=TOKENS, ROWS=ROWS, NATIVE=native, num_warps=8, num_stages=4 if plan.gpu.capability == 90 else 2,
    )  # fmt: skip


def _suits_the_vendor(plan: Plan, out: Output, k: int) -> bool:
    """cuBLAS is a third faster than `matmul_fp8`, but takes a scale for each row only with such a result."""
    y = out.y
    is_plain = y.dtype == "bfloat16" and y.is_contiguous and y.is_aligned and y.shape[1] % 16 == 0 and out.bias is None
    return plan.hopper and is_plain and k > 0


def _rounded(plan: Plan, rows: int, width: int) -> Rounded:
    return Rounded(plan.empty([rows, width], "uint8"), plan.empty([rows], "float32"))


@triton.jit(do_not_specialize=["x_rows", "w_rows"])
def round_operands(
    x: tl.tensor,
    x_strides: tl.tuple,
    w: tl.tuple,
    x8: Rounded,
    w8: Rounded,
    x_rows: tl.tensor,
    w_rows: tl.tensor,
    width: tl.tensor,
    F: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes a row of both. So the arithmetic of decoding w overlaps the memory traffic of x."""
    pass_launch_on(PDL)
    if tl.program_id(0) < x_rows:
        _round_row(x, x_strides, x8, w.k, width, None, NATIVE)
    if tl.program_id(0) < w_rows:
        _round_row(w, None, w8, w.k, width, F, NATIVE)


@triton.jit
def _round_row(
    source: tl.tensor,
    strides: tl.tuple,
    target: Rounded,
    k: tl.tensor,
    width: tl.tensor,
    F: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Of packed weights, or without `F` of x. It reads the row for its peak, and then again."""
    PARTNER: tl.constexpr = SPAN // 2 if F is None else F.partner
    row, thread = tl.program_id(0).to(tl.int64), tl.arange(0, THREADS)[:, None, None]
    start = paired_column(thread % 8, PARTNER) // 16 * 16
    peak = tl.zeros(thread.shape, tl.int32)  # as bits, in which NaN is the greatest
    for first in range(0, tl.cdiv(k, SPAN), THREADS // 8):
        for STEP in tl.static_range(0, 2 * PARTNER, PARTNER):
            run, _ = _run(source, strides, Place(row, first + thread // 8, start, STEP, 16), k, F)
            peak = tl.maximum(peak, tl.max(run.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True))
    exponent = tl.max(peak) >> 23
    scale = tl.maximum(exponent - 7, 1) << 23
    tl.store(target.scales + row, tl.where(exponent == 255, float("nan"), scale.to(tl.float32, bitcast=True)))
    inverse = ((254 << 23) - scale).to(tl.float32, bitcast=True)
    for first in range(0, tl.cdiv(k, SPAN), THREADS // 8):
        for STEP in tl.static_range(0, 2 * PARTNER, PARTNER):
            run, column = _run(source, strides, Place(row, first + thread // 8, start, STEP, 16), k, F)
            tl.store(target.codes + row * width + column, _to_e4m3(run * inverse, NATIVE), column < width)


@triton.jit
def _run(source: tl.tensor, strides: tl.tuple, at: Place, k: tl.tensor, F: tl.constexpr) -> tuple:
    """A run in float32, with zeros past the row's end, and its columns."""
    column = at.span * SPAN + at.column + at.STEP + tl.arange(0, 16)[None, None, :]
    if F is None:
        run = tl.load(source + at.row * strides[0] + column.to(tl.int64) * strides[1], column < k, 0.0).to(tl.float32)
    else:
        run = decode(source, at, F)
        if F.overhang:
            run = tl.where(column < k, run, 0.0)
    return run, column


@triton.jit
def _to_e4m3(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """To nearest, ties to even, for |x| ≤ 256."""
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
        normal = ((bits & 0x7FFFFFFF) + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        subnormal = (tl.abs(x) + 2.0**14).to(tl.int32, bitcast=True)  # the sum's last bit counts 2^-9
        return (tl.where(tl.abs(x) < 2.0**-6, subnormal, normal) & 127 | bits >> 24 & 128).to(tl.uint8)


@triton.jit
def _load(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:
        return tl.load(codes)
    else:  # with its exponent and mantissa in a float16's lowest places, E4M3 is 2^8 too small
        bits = tl.load(codes).to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        return bits.to(tl.float16, bitcast=True) * 256


@triton.jit(do_not_specialize=["m", "token_tiles"])
def matmul_fp8(
    x: Rounded,
    w: Rounded,
    out: Output,
    routing: Routing,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    token_tiles: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes ROWS rows of w and one tile of tokens."""
    token_tile, row_tile = tile_at(tl.program_id(0), token_tiles, tl.cdiv(n, ROWS), 16 if routing.order is None else 1)
    wait_for_previous_kernel(PDL)
    matrix, k = matrix_for(token_tile * TOKENS, m, n, width, routing)
    token, column = (
        token_at(token_tile * TOKENS + tl.arange(0, TOKENS), m, routing),
        row_tile * ROWS + tl.arange(0, ROWS),
    )
    x_row, w_row, within = row_of_x(token, routing), matrix + tl.minimum(column, n - 1), tl.arange(0, DEPTH)
    POINTER: tl.constexpr = tl.pointer_type(tl.float8e4nv if NATIVE else tl.uint8)
    x_tile = x.codes.to(POINTER) + x_row[:, None] * width + within[None, :]
    w_tile = w.codes.to(POINTER) + w_row[None, :] * width + within[:, None]
    acc = tl.zeros((TOKENS, ROWS), tl.float32)
    for first in range(0, k, DEPTH):
        acc = tl.dot(_load(x_tile + first, NATIVE), _load(w_tile + first, NATIVE), acc, max_num_imprecise_acc=DEPTH)

    x_scale, w_scale = tl.load(x.scales + x_row, k > 0, 0.0)[:, None], tl.load(w.scales + w_row, k > 0, 0.0)[None, :]
    # The smaller scale first, since the product with the larger alone could overflow.
    x_first = x_scale < w_scale
    acc = acc * tl.where(x_first, x_scale, w_scale) * tl.where(x_first, w_scale, x_scale)
    store(out, acc, token[:, None], column[None, :], n)
