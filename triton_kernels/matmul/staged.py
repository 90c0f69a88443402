"""Tiles of 32 to 128 rows of 16-bit x, by `wgmma` on Hopper. Each weight is rounded once to the dtype of x.

Each warp double-buffers its 16 rows of packed w in shared memory, and decodes a quarter of a span while the tensor
cores multiply the previous quarter. Spans of x arrive by bulk copy in a double buffer that all warps read. The loop has
no CTA-wide barrier.
"""

import functools

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import packed, staged_decoder
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.registers import stacked
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.formats.staging import copy_span, scales_ahead, source_of
from lowbit.triton_kernels.matmul.arrange import arrange
from lowbit.triton_kernels.matmul.fragments import store_accumulator, weight_operand
from lowbit.triton_kernels.matmul.occupancy import ctas_per_sm, pad_shared
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    matrix_for,
    own_bytes,
    own_data,
    tile_count,
)
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start
from lowbit.triton_kernels.matmul.split_k import MAX_SPLITS, SplitK, reduce_splits, split_k_workspace
from lowbit.triton_kernels.ptx import hopper
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 128


def multiply(
    plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING
) -> None:
    """A tile has `tokens` rows of x: 32, 64 or 128."""
    m, (n, k), sms = out.y.shape[0], w.shape[-2:], plan.gpu.sms
    F, weights, token_tiles = staged_decoder(w, 256), packed(plan, w, k), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"staged, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps = cdiv(n, rows) * token_tiles, rows // 16
    shared = 2 * (512 * tokens + rows * F.pitch.value + hopper.MBARRIER_BYTES.value)
    splits = _choose_splits(tiles, cdiv(k, 256), warps // 4, tokens, ctas_per_sm(warps, registers, shared), sms)

    workspace = split_k_workspace(plan, tiles, splits, rows * tokens)
    arranged = arrange(plan, x, m, w.format, tokens, workspace, routing, swizzled=True)
    plan.launch(
        matmul_staged, (tiles * splits,), arranged, weights, out, workspace, routing, m, n, weights.data.nbytes,
        token_tiles, splits, F=F, TOKENS=tokens, ROWS=rows, SHARED=shared, num_warps=warps, num_stages=1,
        maxnreg=registers, extra_shared=pad_shared(shared, cdiv(tiles * splits, sms)),
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _choose_splits(tiles: int, spans: int, groups: int, tokens: int, ctas_per_sm: int, sms: int) -> int:
    """The split-K factor, from a cost model of the busiest SM that was fitted on an H100.

    Its unit is the time for one span in one of a CTA's `groups` warpgroups.
    """

    def time(splits: int) -> float:
        ctas = cdiv(tiles * splits, sms)
        loop = (ctas * groups + 0.75 * cdiv(ctas, ctas_per_sm)) * cdiv(spans, splits)
        return loop + ctas * groups + (ctas * groups * tokens / 32 + 3 if splits > 1 else 0)

    return min(range(1, min(spans, MAX_SPLITS) + 1), key=time)


@triton.jit(do_not_specialize=["m", "nbytes", "token_tiles", "splits"])
def matmul_staged(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    workspace: SplitK,
    routing: Routing,
    m: tl.tensor,
    n: tl.tensor,
    nbytes: tl.int64,
    token_tiles: tl.tensor,
    splits: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SHARED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA takes ROWS rows of w, one tile of tokens and one of `splits` ranges of k."""
    DTYPE: tl.constexpr = arranged.dtype.element_ty
    WARPS: tl.constexpr = ROWS // 16
    X_BYTES: tl.constexpr = 2 * TOKENS * SPAN
    W_BYTES: tl.constexpr = ROWS * F.pitch
    x_ring = hopper.own_shared_memory(SHARED)
    w_ring = x_ring + 2 * X_BYTES
    barriers = w_ring + 2 * W_BYTES
    hopper.init_mbarrier(barriers)
    hopper.init_mbarrier(barriers + hopper.MBARRIER_BYTES)

    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first_row, token_tile = tile // token_tiles * ROWS, tile % token_tiles
    w = Weights(w.k, own_data(w, out, first_row, F), w.code, w.sides)
    matrix, k = matrix_for(token_tile * TOKENS, m, n, w.k, routing)
    spans = tl.cdiv(k, SPAN)
    first, end = split * spans // splits, (split + 1) * spans // splits
    thread = tl.arange(0, 32 * WARPS)[:, None, None]
    row, column = thread // 4 * 2, paired_column(thread % 4, F.partner)  # a quad takes two adjacent rows
    matrix = tl.where(first < end, matrix, 0)  # an absent expert has no rows in w
    rows = matrix + tl.minimum(first_row + row, n - 1), matrix + tl.minimum(first_row + row + 1, n - 1)

    # This may precede the PDL wait: the previous kernel is `arrange_x`, which has waited and writes no weights.
    source = source_of(w, matrix + first_row, own_bytes(w, out, nbytes, first_row, F), F)
    copy_span(source, w_ring, thread // 32 * 16, thread % 32, first, first < end, F)
    scales = scales_ahead(w, rows, first * SPAN + column, F)
    tl.debug_barrier()
    wait_for_previous_kernel(PDL)
    arranged += (token_tile.to(tl.int64) * spans + first) * (TOKENS * SPAN)
    for STAGE in tl.static_range(2):
        barrier, x_stage = barriers + hopper.MBARRIER_BYTES * STAGE, x_ring + STAGE * X_BYTES
        hopper.release(barrier, x_stage, arranged + STAGE * TOKENS * SPAN, first + STAGE < end, X_BYTES, WARPS)

    anchor = hopper.layout_anchor(workspace.arrived + thread, n < 0)
    acc = hopper.zeros(thread, TOKENS // 2)
    for span in range(first, end):
        let_next_kernel_start(span + 1 == end, PDL and TOKENS == 32)  # it slows wider tiles
        stage, phase = (span - first) & 1, (span - first) >> 1
        barrier, x_stage = barriers + hopper.MBARRIER_BYTES * stage, x_ring + stage * X_BYTES
        copy_span(source, w_ring + (1 - stage) * W_BYTES, thread // 32 * 16, thread % 32, span + 1, span + 1 < end, F)
        address = hopper.wait_for_copies(w_ring + stage * W_BYTES, anchor)
        present, scales = scales, scales_ahead(w, rows, (span + 1) * SPAN + column, F)
        for RUN in tl.static_range(4):
            operand = weight_operand(w, source, address, present, (row, span, column), RUN, F, DTYPE)
            if RUN == 0:
                hopper.acquire(barrier, phase)
            acc = hopper.start_wgmma(acc, operand, x_stage + RUN * (X_BYTES // 4), DTYPE)
            # If a wgmma were still running at the end of the loop body, ptxas would serialise all of them.
            acc = hopper.wait_for_wgmma(acc, 1 if RUN < 3 else 0)
        hopper.release(barrier, x_stage, arranged + 2 * TOKENS * SPAN, span + 2 < end, X_BYTES, WARPS)
        arranged += TOKENS * SPAN

    sums = stacked(acc).reshape(32 * WARPS, TOKENS // 8, 4)
    place = (tl.arange(0, TOKENS // 8)[None, :, None] * (32 * WARPS) + thread) * 4 + tl.arange(0, 4)[None, None, :]
    last, sums = reduce_splits(workspace, sums, place, tile, split, splits)
    if last:
        store_accumulator(out, sums, thread, True, token_tile * TOKENS, first_row, m, n, routing)
