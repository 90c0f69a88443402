"""Tiles of 8 to 32 rows of 16-bit x on Hopper, in one launch.

The weights are staged in shared memory as in `staged`, but multiplied by `mma`, whose B operand comes from registers.
So x needs no permuting kernel: each lane reads the columns that match its own run. k is divided twice: among the
*slices* of a CTA, which are groups of warps, and among the CTAs of a cluster (split-K). Both are summed through
distributed shared memory.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import packed, staged_decoder
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.formats.staging import copy_span, scales_ahead, source_of
from lowbit.triton_kernels.matmul.fragments import (
    gathered_token_at,
    store_accumulator,
    store_sum_of_splits,
    with_row_scales,
)
from lowbit.triton_kernels.matmul.occupancy import ctas_per_sm, most_ctas_per_sm, pad_shared
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    aligned_rows,
    has_short_runs,
    matrix_for,
    own_bytes,
    own_data,
    row_of_x,
    tile_count,
)
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start, prefetch_rows, side_by_side, wait_for_x
from lowbit.triton_kernels.matmul.spans import add_codes, add_weights, copy_x, minus_bias_operand, sum_of_terms
from lowbit.triton_kernels.ptx import cluster, hopper
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Card, Plan
from lowbit.triton_kernels.tuning import tiles_for

TOKENS = (8, 16, 32)


class Division(NamedTuple):
    """`work` is the busiest SM's, in the time for one span in four warps."""

    work: float
    slices: int
    splits: int


def multiply(
    plan: Plan,
    x: Buffer,
    w: QuantizedTensor,
    out: Output,
    tokens: int,
    routing: Routing = NO_ROUTING,
    follows: bool = False,
    leads: bool = False,
) -> None:
    """A tile has `tokens` rows of x, one of TOKENS."""
    m, (n, k), x = out.y.shape[0], w.shape[-2:], aligned_rows(plan, x)
    F, weights, token_tiles = staged_decoder(w, 256, x.dtype), packed(plan, w, k), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"clustered, tokens {tokens}"]
    _, slices, splits = division_for(plan.gpu, token_tiles, n, k, tokens, F.pitch.value)
    tiles, shared = cdiv(n, tile["rows"]) * token_tiles, slices * _slice_bytes(tokens, tile["rows"], F.pitch.value)
    # Multiplying the codes saves instructions on each weight, but costs some for each token.
    codes = tokens == 8 and has_short_runs(F) and F.has_minimum.value and not F.sides.value
    plan.launch(
        matmul_clustered, (tiles,), x, weights, out, routing, x.strides[0], m, n, weights.data.nbytes, token_tiles,
        splits, F=F, TOKENS=tokens, ROWS=tile["rows"], SLICES=slices, CODES=codes, **side_by_side(plan, follows, leads),
        num_warps=slices * tile["rows"] // 16, num_stages=1, maxnreg=tile["registers"],
        cluster=splits, extra_shared=pad_shared(shared, _most_ctas_per_sm(tiles, splits, plan.gpu.sms)),
    )  # fmt: skip


def division_for(gpu: Card, token_tiles: int, n: int, k: int, tokens: int, pitch: int) -> Division:
    tile = tiles_for(gpu.capability)[f"clustered, tokens {tokens}"]
    rows, warps = tile["rows"], tile["rows"] // 16
    slices_per_sm = ctas_per_sm(warps, tile["registers"], _slice_bytes(tokens, rows, pitch))
    return _divide(cdiv(n, rows) * token_tiles, cdiv(k, 256), warps, slices_per_sm, gpu.sms)


def _slice_bytes(tokens: int, rows: int, pitch: int) -> int:
    return 2 * (2 * SPAN.value * tokens + rows * pitch)


def _most_ctas_per_sm(tiles: int, splits: int, sms: int) -> int:
    """Fitted: this kernel's large clusters reach three quarters of the SMs."""
    return most_ctas_per_sm(tiles, splits, sms if splits <= 2 else sms * 6 // 7)


@functools.lru_cache(maxsize=4096)
def _divide(tiles: int, spans: int, warps: int, slices_per_sm: int, sms: int) -> Division:
    """The k slices in a CTA, of `warps` warps each, and the CTAs in a cluster, from a cost model fitted on an H100."""

    def division(slices: int, splits: int) -> Division:
        busy = _most_ctas_per_sm(tiles, splits, sms) * slices
        work = busy * warps / 4
        return Division((work + 0.5 * cdiv(busy, slices_per_sm)) * cdiv(spans, slices * splits) + work, slices, splits)

    most, usable = min(spans, cluster.MAX_SUMS), [slices for slices in (1, 2, 4) if slices <= slices_per_sm]
    return min(division(slices, splits) for slices in usable for splits in range(1, most // slices + 1))


@triton.jit(do_not_specialize=["m", "n", "nbytes", "token_tiles", "splits"])
def matmul_clustered(
    x: tl.tensor,
    w: tl.tuple,
    out: Output,
    routing: Routing,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    nbytes: tl.int64,
    token_tiles: tl.tensor,
    splits: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SLICES: tl.constexpr,
    CODES: tl.constexpr,
    FOLLOWS: tl.constexpr,
    LEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes ROWS rows of w, one tile of tokens and one of `splits` ranges of k.

    In each step, each slice takes one span. A slice has two stages, and a stage holds a span of x and then one of w.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 2 * ROWS  # in a slice
    X_BYTES: tl.constexpr = 2 * TOKENS * SPAN
    STAGE: tl.constexpr = X_BYTES + ROWS * F.pitch
    every = tl.arange(0, SLICES * THREADS)[:, None, None]
    k_slice, thread, warp, lane = every // THREADS, every % THREADS, every % THREADS // 32, every % 32
    shared = hopper.own_shared_memory(SLICES * 2 * STAGE)
    ring = shared + k_slice * (2 * STAGE)

    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first_row, position = tile // token_tiles * ROWS, tile % token_tiles * TOKENS
    w = Weights(w.k, own_data(w, out, first_row, F), w.code, w.sides)
    last_span, steps = tl.cdiv(w.k, SPAN) - 1, tl.cdiv(w.k, SLICES * SPAN)
    first, end = split * steps // splits, (split + 1) * steps // splits
    if PDL and routing.experts is None:  # the previous kernel may still be writing `experts`
        prefetch_rows(w, first_row, first * SLICES, n, F, ROWS, SLICES, SLICES * THREADS)
    wait_for_x(PDL, FOLLOWS, LEADS)
    matrix, k = matrix_for(position, m, n, w.k, routing)
    if routing.experts is not None:
        matrix, end = tl.where(k > 0, matrix, 0), tl.where(k > 0, end, first)  # skips an absent expert
    row, column = thread // 4 * 2, paired_column(lane % 4, F.partner)  # a quad takes two adjacent rows
    rows = matrix + tl.minimum(first_row + row, n - 1), matrix + tl.minimum(first_row + row + 1, n - 1)
    source, first_span = (
        source_of(w, matrix + first_row, own_bytes(w, out, nbytes, first_row, F), F),
        first * SLICES + k_slice,
    )
    copy_span(source, ring + X_BYTES, 16 * warp, lane, tl.minimum(first_span, last_span), first < end, F)
    token = gathered_token_at(position + thread // (THREADS // TOKENS), m, routing)
    x += row_of_x(token, routing) * x_stride
    copy_x(x, ring, thread, first_span, w.k, (token >= 0) & (first < end), THREADS // TOKENS, F)
    scales = scales_ahead(w, rows, first_span * SPAN + column, F)

    anchor = hopper.layout_anchor(w.data + 4 * every, n < 0)
    acc = hopper.zeros(every, 8 if CODES else TOKENS // 2)
    minus_bias = minus_bias_operand(w.data + 4 * every, n < 0, DTYPE) if CODES else ()
    for step in range(first, end):
        stage, more, span = (step - first) & 1, step + 1 < end, step * SLICES + k_slice
        let_next_kernel_start(step + 1 >= end, PDL)
        other = ring + (1 - stage) * STAGE
        copy_span(source, other + X_BYTES, 16 * warp, lane, tl.minimum(span + SLICES, last_span), more, F)
        address = hopper.wait_for_slice(ring + stage * STAGE, anchor, k_slice, THREADS)
        copy_x(x, other, thread, span + SLICES, w.k, (token >= 0) & more, THREADS // TOKENS, F)
        present, scales = scales, scales_ahead(w, rows, (span + SLICES) * SPAN + column, F)
        staged, at = (source, address + X_BYTES, present), (row, tl.minimum(span, last_span), column)
        if CODES:
            acc = add_codes(acc, w, staged, at, (address, lane), minus_bias, F, DTYPE)
        else:
            acc = add_weights(acc, w, staged, at, (address, lane), F, DTYPE)
    if CODES:
        acc = sum_of_terms(acc, DTYPE)
    acc = with_row_scales(acc, w, rows, k > 0, F)

    if splits * SLICES > 1:
        store_sum_of_splits(
            out, acc, shared, thread, k_slice, splits, position, first_row, m, n, routing, SLICES, 2 * STAGE
        )
    else:
        store_accumulator(out, acc, thread, True, position, first_row, m, n, routing)
    wait_for_previous_kernel(PDL and FOLLOWS)
