"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.triton_kernels.intrinsics import INF, wait_for_previous_kernel
from lowbit.triton_kernels.launch import launch, next_power_of_2

Partial = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

MOST_PARTIALS = 8  # in one launch. Each count is a compiled kernel, so more are merged in rounds.
TILE_ELEMENTS = 1024


@ops.merge_attention.implement("triton")
def merge_attention(results: Partial, partials: Sequence[Sequence[torch.Tensor]]) -> None:
    device = results[0].device
    merged = _merge(device, partials[:MOST_PARTIALS])
    for start in range(MOST_PARTIALS, len(partials), MOST_PARTIALS - 1):
        merged = _merge(device, [merged, *partials[start : start + MOST_PARTIALS - 1]])
    for result, value in zip(results, merged):
        result.copy_(value)


def new_partial(like: torch.Tensor, shape: Sequence[int]) -> Partial:
    """Room for a partial whose `out` has this shape, on the device of `like`."""
    out = like.new_empty(shape, dtype=torch.float32)
    return out, out.new_empty(shape[:3]), out.new_empty(shape[:3])


def _merge(device: torch.device, partials: Sequence[Sequence[torch.Tensor]]) -> Partial:
    fields = [tuple(x.contiguous() for x in field) for field in zip(*partials)]
    merged = new_partial(partials[0][0], partials[0][0].shape)
    rows, v_dim = merged[1].numel(), merged[0].shape[3]
    width = min(TILE_ELEMENTS, next_power_of_2(v_dim))
    tile_rows = min(128, TILE_ELEMENTS // width)
    grid = cdiv(rows, tile_rows), max(1, cdiv(v_dim, width))
    launch(_merge_partials, grid, device, *fields, merged, rows, V_DIM=v_dim, TILE_ROWS=tile_rows, WIDTH=width)
    return merged


@triton.jit(do_not_specialize=["rows"])
def _merge_partials(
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
    channel, live = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH), row < rows
    wait_for_previous_kernel(PDL)

    top = tl.full((TILE_ROWS,), -INF, tl.float32)
    for i in tl.static_range(len(outs)):
        top = tl.maximum(top, tl.load(max_logits[i] + row, live, -INF))
    total = tl.zeros_like(top)
    for i in tl.static_range(len(outs)):
        total += weight_of(max_logits[i] + row, exp_sums[i] + row, live, top)
    out = tl.zeros((TILE_ROWS, WIDTH), tl.float32)
    for i in tl.static_range(len(outs)):
        share = share_of(weight_of(max_logits[i] + row, exp_sums[i] + row, live, top), total)
        part = tl.load(outs[i] + row[:, None] * V_DIM + channel, live[:, None] & (channel < V_DIM), 0.0)
        out += share[:, None] * part
    store_results(results, row, live, channel, out, top, total, V_DIM)


@triton.jit
def weight_of(max_logit: tl.tensor, exp_sum: tl.tensor, live: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Loads a partial's exp_sum, and makes it relative to the logit `top`."""
    return tl.load(exp_sum, live, 0.0) * tl.exp(tl.load(max_logit, live, -INF) - tl.where(top == -INF, 0.0, top))


@triton.jit
def share_of(weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Division is approximate, but a partial merged with empty ones alone must keep its bits."""
    return tl.where(weight == total, 1.0, weight / total)


@triton.jit
def store_results(
    results: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    out: tl.tensor,
    max_logit: tl.tensor,
    exp_sum: tl.tensor,
    V_DIM: tl.constexpr,
) -> None:
    """Writes to the contiguous `(out,)` or `(out, max_logit, exp_sum)`. Grid axis 1 goes over slices of channels."""
    tl.store(results[0] + row[:, None] * V_DIM + channel, out, live[:, None] & (channel < V_DIM))
    if len(results) == 3:
        tl.store(results[1] + row, max_logit, live & (tl.program_id(1) == 0))
        tl.store(results[2] + row, exp_sum, live & (tl.program_id(1) == 0))
