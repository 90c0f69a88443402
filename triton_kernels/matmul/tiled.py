"""Tiles of 16 to 64 rows of 16-bit x, on the tensor cores. Each weight is rounded once to the type of x.

The weights are the left operand of the product and are decoded straight into its registers: quad `g` of a warp holds
rows `g` and `g + 8`, and each of its four lanes decodes four runs of a span. That fixes an order of k, so a small first
kernel copies x into the same order. It also pads x, gathers an expert's tokens and clears the split's counters.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.registers import concatenate
from lowbit.triton_kernels.formats.runs import SPAN, Place, decode, paired_column
from lowbit.triton_kernels.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.launch import card, launch
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    matrix_for,
    row_of_x,
    store,
    tile_count,
    token_at,
)
from lowbit.triton_kernels.tiles import TILES

MOST_PARTS = tl.constexpr(8)
REGISTERS_PER_PROCESSOR = 65536


class Split(NamedTuple):
    """Room for the sums over each part of k, and for each tile a count of the parts that have finished."""

    partial: tl.tensor
    arrived: tl.tensor


def tile_tokens(m: int) -> int:
    return 16 if m <= 16 else 32 if m <= 32 else 64


def multiply(x: torch.Tensor, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING) -> None:
    """A program takes `tokens` tokens, as `tile_tokens` gives."""
    m, (n, k), device = out.y.shape[0], w.shape[-2:], x.device
    F, spans, token_tiles = decoder(w.format, k, 256, unstaged=True), cdiv(k, 256), tile_count(m, tokens, routing)
    tile = TILES[f"tiled, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps = cdiv(n, rows) * token_tiles, rows // 16
    # The weights are not prefetched, so it takes other programs on the processor to hide their latency.
    resident = REGISTERS_PER_PROCESSOR // (32 * warps * registers)
    parts = _parts(tiles, spans, resident, card(device).processors)

    arranged, split = x.new_empty(token_tiles * spans * tokens * 256), None
    if parts > 1:
        partial = x.new_empty(tiles * parts * rows * tokens, dtype=torch.float32)
        split = Split(partial, x.new_empty(tiles, dtype=torch.int32))
    launch(
        _arrange, (token_tiles * spans * tokens // 16,), device, x, arranged, split, routing, *x.stride(), m, k, tiles,
        F=F, TOKENS=tokens, num_warps=16,
    )  # fmt: skip
    launch(
        _multiply, (tiles * parts,), device, arranged, packed(w, k), out, split, routing, m, n, token_tiles, parts,
        F=F, TOKENS=tokens, ROWS=rows, num_warps=warps, num_stages=tile["stages"], maxnreg=registers,
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _parts(tiles: int, spans: int, resident: int, processors: int) -> int:
    """Into how many parts to split k, by a model of the busiest processor's time that was fitted on an H100."""

    def time(parts: int) -> float:
        programs = cdiv(tiles * parts, processors)
        # A round of programs waits for memory together, for as long as 2.5 of them compute.
        per_span = programs + 2.5 * cdiv(programs, resident)
        return per_span * (cdiv(spans, parts) + (0.4 + 0.2 * parts if parts > 1 else 0))

    return min(range(1, min(max(1, spans // 2), MOST_PARTS.value) + 1), key=time)


@triton.jit(do_not_specialize=["m", "k", "tiles"])
def _arrange(
    x: tl.tensor,
    arranged: tl.tensor,
    split: "Split | None",
    routing: Routing,
    token_stride: tl.tensor,
    column_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `arranged[token tile, span, token, SPAN]`, 16 tokens to a program."""
    wait_for_previous_kernel(PDL)
    if split is not None:
        for first in range(tl.program_id(0) * 128, tiles, tl.num_programs(0) * 128):
            tl.store(split.arrived + first + tl.arange(0, 128), 0, first + tl.arange(0, 128) < tiles)

    line = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    slab, spans = tl.program_id(0) // (TOKENS // 16), tl.cdiv(k, SPAN)
    token = token_at(slab // spans * TOKENS + line % TOKENS, m, routing)
    # The product takes two weights from each lane in turn.
    place = tl.arange(0, SPAN)[None, :]
    run, lane, within = place // 64, place // 2 % 4, place // 8 % 8 * 2 + place % 2
    column = slab % spans * SPAN + run // 2 * 128 + run % 2 * F.partner + paired_column(lane, F) + within
    source = x + row_of_x(token, routing) * token_stride + column.to(tl.int64) * column_stride
    tl.store(arranged + line * SPAN + place, tl.load(source, (token >= 0) & (column < k), 0.0))


@triton.jit(do_not_specialize=["m", "n", "token_tiles", "parts"])
def _multiply(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    split: "Split | None",
    routing: Routing,
    m: tl.tensor,
    n: tl.tensor,
    token_tiles: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes ROWS rows of w, one tile of tokens and one of `parts` ranges of k."""
    DTYPE: tl.constexpr = arranged.dtype.element_ty
    wait_for_previous_kernel(PDL)
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    first_row, token_tile = tile // token_tiles * ROWS, tile % token_tiles
    matrix, k = matrix_for(token_tile * TOKENS, m, n, w.k, routing)
    # Every thread appears twice, once for each of its two rows.
    twice = tl.arange(0, 4 * ROWS)[:, None, None]
    thread, second = twice % (2 * ROWS), twice // (2 * ROWS)
    row = first_row + thread // 32 * 16 + thread // 4 % 8 + 8 * second
    row, column = matrix + tl.minimum(row, n - 1), paired_column(thread % 4, F)
    spans = tl.cdiv(k, SPAN)
    arranged += token_tile.to(tl.int64) * spans * (TOKENS * SPAN)
    within_span = tl.arange(0, TOKENS)[None, :] * SPAN + tl.arange(0, SPAN)[:, None]

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for span in range(part * spans // parts, (part + 1) * spans // parts):
        runs = concatenate(_two_runs(w, row, span, column, 0, F), _two_runs(w, row, span, column, 128, F)).to(DTYPE)
        # (row, warp, quad, lane, pair, 2) becomes (warp, row, quad) by (pair, lane, 2).
        weights = runs.reshape(2, ROWS // 16, 8, 4, 32, 2).permute(1, 0, 2, 4, 3, 5).reshape(ROWS, SPAN)
        total = tl.dot(weights, tl.load(arranged + tl.cast(span, tl.int64) * (TOKENS * SPAN) + within_span), total)

    token = token_at(token_tile * TOKENS + tl.arange(0, TOKENS)[None, :], m, routing)
    if split is None:
        store(out, total, token, first_row + tl.arange(0, ROWS)[:, None], n)
    else:
        # Whichever part finishes last adds them all up, always in the same order.
        partial = split.partial + tile * parts * (ROWS * TOKENS)
        partial += tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
        tl.store(partial + part * (ROWS * TOKENS), total)
        tl.debug_barrier()
        if tl.atomic_add(split.arrived + tile, 1) == parts - 1:
            total = tl.zeros((ROWS, TOKENS), tl.float32)
            for i in tl.static_range(MOST_PARTS):
                total += tl.load(partial + i * (ROWS * TOKENS), i < parts, 0.0, cache_modifier=".cg")
            store(out, total, token, first_row + tl.arange(0, ROWS)[:, None], n)


@triton.jit
def _two_runs(
    w: tl.tuple, row: tl.tensor, span: tl.tensor, column: tl.tensor, STEP: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    first = decode(w, Place(row, span, column, STEP, 16), F)
    return concatenate(first, decode(w, Place(row, span, column, STEP + F.partner, 16), F))
