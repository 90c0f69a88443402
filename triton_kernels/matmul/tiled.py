"""Tiles of 16 to 64 rows of 16-bit x, by `tl.dot` on any GPU. Each weight is rounded once to the dtype of x."""

import functools

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import decoder, packed
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.registers import concatenate
from lowbit.triton_kernels.formats.runs import SPAN, Place, decode, paired_column
from lowbit.triton_kernels.formats.sides import row_scale
from lowbit.triton_kernels.matmul.arrange import arrange
from lowbit.triton_kernels.matmul.occupancy import REGISTERS_PER_SM
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    matrix_for,
    own_data,
    store,
    tile_count,
    token_at,
)
from lowbit.triton_kernels.matmul.split_k import MAX_SPLITS, SplitK, reduce_splits, split_k_workspace
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 64


def multiply(
    plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING
) -> None:
    """A tile has `tokens` rows of x: 16, 32 or 64."""
    m, (n, k) = out.y.shape[0], w.shape[-2:]
    F = decoder(w.format, k, 256, "hidden", operand=x.dtype)
    spans, token_tiles = cdiv(k, 256), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"tiled, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps = cdiv(n, rows) * token_tiles, rows // 16
    # The weights are not prefetched, so only other CTAs on the SM hide their latency.
    ctas_per_sm = REGISTERS_PER_SM // (32 * warps * registers)
    splits = _choose_splits(tiles, spans, ctas_per_sm, plan.gpu.sms)

    workspace = split_k_workspace(plan, tiles, splits, rows * tokens)
    # How many adjacent columns of the operand Triton gives to a lane. With any other number the decoded weights would
    # go through shared memory, and they would also with the B200's own matrix instruction.
    adjacent = 2 if plan.hopper else 4
    options = {"arch": "sm89"} if 100 <= plan.gpu.capability < 120 else {}
    arranged = arrange(plan, x, m, w.format, tokens, workspace.arrived, routing, adjacent=adjacent)
    plan.launch(
        matmul_tiled, (tiles * splits,), arranged, packed(plan, w, k), out, workspace, routing, m, n, token_tiles,
        splits, F=F, TOKENS=tokens, ROWS=rows, ADJACENT=adjacent, num_warps=warps, num_stages=tile["stages"],
        maxnreg=registers, **options,
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _choose_splits(tiles: int, spans: int, ctas_per_sm: int, sms: int) -> int:
    """The split-K factor, from a cost model of the busiest SM that was fitted on an H100."""

    def time(splits: int) -> float:
        ctas = cdiv(tiles * splits, sms)
        # Each wave of CTAs waits for memory for as long as 2.5 CTAs compute.
        per_span = ctas + 2.5 * cdiv(ctas, ctas_per_sm)
        return per_span * (cdiv(spans, splits) + (0.4 + 0.2 * splits if splits > 1 else 0))

    return min(range(1, min(max(1, spans // 2), MAX_SPLITS) + 1), key=time)


@triton.jit(do_not_specialize=["m", "n", "token_tiles", "splits"])
def matmul_tiled(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    workspace: SplitK,
    routing: Routing,
    m: tl.tensor,
    n: tl.tensor,
    token_tiles: tl.tensor,
    splits: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    ADJACENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes ROWS rows of w, one tile of tokens and one of `splits` ranges of k."""
    DTYPE: tl.constexpr = arranged.dtype.element_ty
    wait_for_previous_kernel(PDL)
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first_row, token_tile = tile // token_tiles * ROWS, tile % token_tiles
    w = Weights(w.k, own_data(w, out, first_row, F), w.code, w.sides)
    matrix, k = matrix_for(token_tile * TOKENS, m, n, w.k, routing)
    # Every thread appears twice, once for each of its two rows.
    twice = tl.arange(0, 4 * ROWS)[:, None, None]
    thread, second = twice % (2 * ROWS), twice // (2 * ROWS)
    row = first_row + thread // 32 * 16 + thread // 4 % 8 + 8 * second
    row, column = matrix + tl.minimum(row, n - 1), paired_column(thread % 4, F.partner)
    spans = tl.cdiv(k, SPAN)
    arranged += token_tile.to(tl.int64) * spans * (TOKENS * SPAN)
    within_half = tl.arange(0, TOKENS)[None, :] * SPAN + tl.arange(0, SPAN // 2)[:, None]

    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for span in range(split * spans // splits, (split + 1) * spans // splits):
        x = arranged + tl.cast(span, tl.int64) * (TOKENS * SPAN) + within_half
        # With two chained dots, Triton gives each warp whole rows of w on every GPU. With one it may not.
        for STEP in tl.static_range(0, SPAN, SPAN // 2):
            runs = _two_runs(w, row, span, column, STEP, F).to(DTYPE)
            # (row, warp, quad, lane, piece, ADJACENT) becomes (warp, row, quad) by (piece, lane, ADJACENT).
            weights = runs.reshape(2, ROWS // 16, 8, 4, 32 // ADJACENT, ADJACENT).permute(1, 0, 2, 4, 3, 5)
            acc = tl.dot(weights.reshape(ROWS, SPAN // 2), tl.load(x + STEP), acc)

    token = token_at(token_tile * TOKENS + tl.arange(0, TOKENS)[None, :], m, routing)
    place = tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
    last, acc = reduce_splits(workspace, acc, place, tile, split, splits)
    if last:
        own = first_row + tl.arange(0, ROWS)[:, None]
        if F.unscaled:
            acc *= row_scale(w, tl.where(k > 0, matrix, 0) + tl.minimum(own, n - 1), k > 0, F)
        store(out, acc, token, own, n)


@triton.jit
def _two_runs(
    w: tl.tuple, row: tl.tensor, span: tl.tensor, column: tl.tensor, STEP: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    first = decode(w, Place(row, span, column, STEP, 16), F)
    return concatenate(first, decode(w, Place(row, span, column, STEP + F.partner, 16), F))
