"""Tiles of 16 to 64 rows of 16-bit x on any card's tensor cores. Each weight is rounded once to the type of x."""

import functools

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.registers import concatenate
from lowbit.triton_kernels.formats.runs import SPAN, Place, decode, paired_column
from lowbit.triton_kernels.matmul.arrange import arrange
from lowbit.triton_kernels.matmul.operands import NO_ROUTING, Output, Routing, matrix_for, store, tile_count, token_at
from lowbit.triton_kernels.matmul.residence import REGISTERS_PER_PROCESSOR
from lowbit.triton_kernels.matmul.split import MAX_PARTS, Split, add_parts, split_for
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 64


def multiply(
    plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING
) -> None:
    """A program takes `tokens` tokens, 16, 32 or 64."""
    m, (n, k) = out.y.shape[0], w.shape[-2:]
    F, spans, token_tiles = decoder(w.format, k, 256, "hidden"), cdiv(k, 256), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"tiled, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps = cdiv(n, rows) * token_tiles, rows // 16
    # The weights are not prefetched, so it takes other programs on the processor to hide their latency.
    resident = REGISTERS_PER_PROCESSOR // (32 * warps * registers)
    parts = _parts(tiles, spans, resident, plan.gpu.sms)

    split = split_for(plan, tiles, parts, rows * tokens)
    arranged = arrange(plan, x, m, w.format, tokens, split, routing)
    plan.launch(
        matmul_tiled, (tiles * parts,), arranged, packed(plan, w, k), out, split, routing, m, n, token_tiles, parts,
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

    return min(range(1, min(max(1, spans // 2), MAX_PARTS) + 1), key=time)


@triton.jit(do_not_specialize=["m", "n", "token_tiles", "parts"])
def matmul_tiled(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    split: Split,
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
    row, column = matrix + tl.minimum(row, n - 1), paired_column(thread % 4, F.partner)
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
    place = tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
    last, total = add_parts(split, total, place, tile, part, parts)
    if last:
        store(out, total, token, first_row + tl.arange(0, ROWS)[:, None], n)


@triton.jit
def _two_runs(
    w: tl.tuple, row: tl.tensor, span: tl.tensor, column: tl.tensor, STEP: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    first = decode(w, Place(row, span, column, STEP, 16), F)
    return concatenate(first, decode(w, Place(row, span, column, STEP + F.partner, 16), F))
