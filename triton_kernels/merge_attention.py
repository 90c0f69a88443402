"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.triton_kernels.ptx.intrinsics import INF, next_power_of_2, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

Partial = tuple[Buffer, ...]  # (out, max_logit, exp_sum)

MAX_PARTIALS = 8  # in one launch. Each count is a compiled kernel, so more are merged in rounds.
TILE_ELEMENTS = 1024


@ops.merge_attention.implement("triton")
def merge_attention(plan: Plan, results: Partial, partials: Sequence[Partial]) -> None:
    pending = partials[:MAX_PARTIALS]
    for start in range(MAX_PARTIALS, len(partials), MAX_PARTIALS - 1):
        merged = tuple(plan.empty(result.shape, "float32") for result in results)
        _merge(plan, merged, pending)
        pending = [merged, *partials[start : start + MAX_PARTIALS - 1]]
    _merge(plan, results, pending)


def _merge(plan: Plan, merged: Partial, partials: Sequence[Partial]) -> None:
    fields = [tuple(map(plan.contiguous, field)) for field in zip(*partials)]
    rows, v_dim = merged[1].size, merged[0].shape[3]
    width = min(TILE_ELEMENTS, next_power_of_2(v_dim))
    tile_rows = min(128, TILE_ELEMENTS // width)
    grid = cdiv(rows, tile_rows), max(1, cdiv(v_dim, width))
    plan.launch(merge_partials, grid, *fields, merged, rows, V_DIM=v_dim, TILE_ROWS=tile_rows, WIDTH=width)


@triton.jit(do_not_specialize=["rows"])
def merge_partials(
    outs: tl.tuple,
    max_logits: tl.tuple,
    exp_sums: tl.tuple,
    results: tl.tuple,
    rows: tl.tensor,
    V_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    channel, valid = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), row < rows
    wait_for_previous_kernel(PDL)

    row_max = tl.full((TILE_ROWS,), -INF, tl.float32)
    for i in tl.static_range(len(outs)):
        row_max = tl.maximum(row_max, tl.load(max_logits[i] + row, valid, -INF))
    row_sum = tl.zeros_like(row_max)
    for i in tl.static_range(len(outs)):
        row_sum += weight_of(max_logits[i] + row, exp_sums[i] + row, valid, row_max)
    out = tl.zeros((TILE_ROWS, WIDTH), tl.float32)
    for i in tl.static_range(len(outs)):
        share = share_of(weight_of(max_logits[i] + row, exp_sums[i] + row, valid, row_max), row_sum)
        partial = tl.load(outs[i] + row[:, None] * V_DIM + channel, valid[:, None] & (channel < V_DIM), 0.0)
        out += share[:, None] * partial
    store_results(results, row, valid, channel, out, row_max, row_sum, V_DIM)


@triton.jit
def weight_of(max_logit: tl.tensor, exp_sum: tl.tensor, valid: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Loads a partial's exp_sum, rescaled to the maximum `row_max`."""
    return tl.load(exp_sum, valid, 0.0) * tl.exp(
        tl.load(max_logit, valid, -INF) - tl.where(row_max == -INF, 0.0, row_max)
    )


@triton.jit
def share_of(weight: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Division is approximate, but a partial merged with empty ones alone must keep its bits."""
    return tl.where(weight == row_sum, 1.0, weight / row_sum)


@triton.jit
def store_results(
    results: tl.tuple,
    row: tl.tensor,
    valid: tl.tensor,
    channel: tl.tensor,
    out: tl.tensor,
    max_logit: tl.tensor,
    exp_sum: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Writes to the contiguous `(out,)` or `(out, max_logit, exp_sum)`. Grid axis 1 indexes tiles of channels."""
    tl.store(results[0] + row[:, None] * V_DIM + channel, out, valid[:, None] & (channel < V_DIM))
    if len(results) == 3:
        tl.store(results[1] + row, max_logit, valid & (tl.program_id(1) == 0))
        tl.store(results[2] + row, exp_sum, valid & (tl.program_id(1) == 0))
