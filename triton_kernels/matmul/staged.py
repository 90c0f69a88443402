"""Any number of rows of 16-bit x, by `wgmma` on Hopper. Each weight is rounded once to the dtype of x.

Each warp stages its 16 rows of packed w in shared memory, and decodes them into the A registers of one `wgmma` while
the tensor cores run the previous one. x arrives by bulk copy in a ring that all warps read. The last warp to release a
stage refills it, so there is no producer warp and no CTA-wide barrier in the loop.

With many tiles the CTAs are persistent, as `stream_k.py` schedules them, and their copies run on into the next tile.
With few, a cluster splits k.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import packed, staged_decoder
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.formats.staging import source_of
from lowbit.triton_kernels.matmul import stream_k
from lowbit.triton_kernels.matmul.arrange import FEWEST_TOKENS, SHRINKS_FROM, arrange, tokens_in_tile
from lowbit.triton_kernels.matmul.fragments import (
    store_accumulator,
    store_sum_of_splits,
    weight_operand,
    with_row_scales,
)
from lowbit.triton_kernels.matmul.occupancy import ctas_per_sm, most_ctas_per_sm, pad_shared
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    matrix_for,
    own_bytes,
    own_data,
    tile_at,
    tile_count,
)
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start
from lowbit.triton_kernels.matmul.rings import Ring, Work, ahead, copy_weights, in_ring, load_scales, refill, rows_in_w
from lowbit.triton_kernels.ptx import hopper
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import Tile, tiles_for

# (tokens, rows of w). Experts have tiles of their own, since their many short CTAs must hide each other's start.
SHAPES = ((32, 64), (64, 64), (128, 64), (128, 128), (160, 128), (192, 128), (256, 128))
EXPERT_ROWS = 128
TOKENS_IN_L2 = tl.constexpr(1024)  # rows of x that stay cached while all of w passes


@dataclass(frozen=True)
class Config:
    """The kernel's compile-time constants.

    Attributes:
        w_spans, x_spans: The spans that each ring holds.
        reach: How many spans ahead the copies run.
        x_stages: The bulk copies that bring one span of x.
        wgmmas: How many are committed as a group.
    """

    tokens: tl.constexpr
    rows: tl.constexpr
    persistent: tl.constexpr
    shared: tl.constexpr
    reach: tl.constexpr
    w_spans: tl.constexpr
    x_spans: tl.constexpr
    x_stages: tl.constexpr
    wgmmas: tl.constexpr


def tile_for(capability: int, tokens: int, rows: int, experts: bool = False) -> Tile:
    return tiles_for(capability)[f"staged, tokens {tokens}, " + ("experts" if experts else f"rows {rows}")]


def shared_bytes(tile: Tile, tokens: int, rows: int, pitch: int) -> int:
    x_span = 2 * SPAN.value * tokens + tile["x_stages"] * hopper.MBARRIER_BYTES.value
    return tile["x_spans"] * x_span + tile["w_spans"] * rows * pitch


def reach(tile: Tile) -> int:
    """A piece of a tile has at least so many spans, since the copies run only into the next piece."""
    return max(tile["w_spans"] - 1, tile["x_spans"] - (tile["x_stages"] == 1))


def multiply(
    plan: Plan,
    x: Buffer,
    w: QuantizedTensor,
    out: Output,
    tokens: int,
    rows: int,
    splits: int = 1,
    streams: bool = False,
    routing: Routing = NO_ROUTING,
) -> None:
    """A tile has `tokens` rows of x and `rows` of w. `splits` is for split-K, and `streams` for stream-K."""
    m, (n, k), sms = out.y.shape[0], w.shape[-2:], plan.gpu.sms
    F, weights, token_tiles = staged_decoder(w, 256, x.dtype), packed(plan, w, k), tile_count(m, tokens, routing)
    tile = tile_for(plan.gpu.capability, tokens, rows, routing.order is not None)
    tiles, shared = cdiv(n, rows) * token_tiles, shared_bytes(tile, tokens, rows, F.pitch.value)
    if plan.overrides.weights:  # a matrix that stands for a larger one gets its share of the SMs, but enough to cut it
        sms = min(sms, max(3, cdiv(sms * n * k, plan.overrides.weights)))
    resident, units = ctas_per_sm(rows // 16, tile["registers"], shared), cdiv(k, 256) // reach(tile)
    # Where several CTAs share an SM, each hides the others' start and end.
    persistent = units > 0 and (streams or (resident == 1 and tiles > sms and splits == 1 and routing.order is None))
    ctas = min(resident * sms, tiles * units) if persistent else tiles
    # One compiled kernel serves with and without stream-K, so both have a workspace.
    partials = stream_k.workspace(plan, ctas if streams else 1, tokens, rows) if persistent else None
    whole_turns = stream_k.whole_turns(tiles, ctas) if streams else cdiv(tiles, ctas)
    rings = (tile[name] for name in ("w_spans", "x_spans", "x_stages", "wgmmas"))
    arranged = arrange(plan, x, m, w.format, tokens, partials and partials.ready, routing, swizzled=True)
    plan.launch(
        matmul_staged, (ctas,),
        arranged, weights, out, routing, partials, m, n, weights.data.nbytes, token_tiles, splits, whole_turns,
        F=F, CONFIG=Config(*map(tl.constexpr, (tokens, rows, persistent, shared, reach(tile), *rings))),
        num_warps=rows // 16, num_stages=1, maxnreg=tile["registers"],
        cluster=splits, extra_shared=pad_shared(shared, most_ctas_per_sm(ctas, splits, plan.gpu.sms)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["m", "nbytes", "token_tiles", "splits", "whole_turns"])
def matmul_staged(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    routing: Routing,
    partials: "stream_k.Partials | None",
    m: tl.tensor,
    n: tl.tensor,
    nbytes: tl.int64,
    token_tiles: tl.tensor,
    splits: tl.tensor,
    whole_turns: tl.tensor,
    F: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The CTAs of a cluster share a tile, and each takes one of `splits` ranges of k."""
    SLOTS: tl.constexpr = CONFIG.x_spans * CONFIG.x_stages
    shared = hopper.own_shared_memory(CONFIG.shared)
    ring = Ring(shared, shared + CONFIG.shared - SLOTS * hopper.MBARRIER_BYTES)
    for SLOT in tl.static_range(SLOTS):
        hopper.init_mbarrier(ring.barriers + SLOT * hopper.MBARRIER_BYTES)
    tl.debug_barrier()

    schedule = stream_k.Schedule(token_tiles * tl.cdiv(n, CONFIG.rows), whole_turns, tl.cdiv(w.k, SPAN), CONFIG.reach)
    turns = stream_k.count_turns(schedule) if CONFIG.persistent else 1
    operands = arranged, w, out, routing, partials, m, n, nbytes, token_tiles, splits, schedule, turns
    wait_for_previous_kernel(PDL and routing.order is not None)  # only with experts does `_work` read memory
    work = _work(operands, 0, F, CONFIG)
    wait_for_previous_kernel(PDL and routing.order is None)
    if routing.order is None or CONFIG.tokens < SHRINKS_FROM:
        _multiply(operands, work, ring, F, CONFIG, CONFIG.tokens, PDL)
    else:
        tokens = tokens_in_tile(work.position, routing, CONFIG.tokens)
        if tokens == CONFIG.tokens:
            _multiply(operands, work, ring, F, CONFIG, CONFIG.tokens, PDL)
        elif tokens == CONFIG.tokens // 2:
            _multiply(operands, work, ring, F, CONFIG, CONFIG.tokens // 2, PDL)
        elif tokens > 0:
            _multiply(operands, work, ring, F, CONFIG, FEWEST_TOKENS, PDL)


@triton.jit
def _work(operands: tl.tuple, turn: tl.tensor, F: tl.constexpr, CONFIG: tl.constexpr) -> Work:
    arranged, w, out, routing, _, m, n, nbytes, token_tiles, splits, schedule, turns = operands
    if CONFIG.persistent:
        tile, first_span, end_span = stream_k.piece_at(schedule, turn, turns)
    else:
        tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
        first_span, end_span = split * schedule.spans // splits, (split + 1) * schedule.spans // splits
    GROUP: tl.constexpr = TOKENS_IN_L2 // CONFIG.tokens if routing.order is None else 1
    token_tile, row_tile = tile_at(tile, token_tiles, tl.cdiv(n, CONFIG.rows), GROUP)
    first_row, position = row_tile * CONFIG.rows, token_tile * CONFIG.tokens
    matrix, k = matrix_for(position, m, n, w.k, routing)
    matrix = tl.where(k > 0, matrix, 0)  # an absent expert has no rows in w
    own = Weights(w.k, own_data(w, out, first_row, F), w.code, w.sides)
    source = source_of(own, matrix + first_row, own_bytes(w, out, nbytes, first_row, F), F)
    x = arranged + position.to(tl.int64) * (schedule.spans * SPAN)
    return Work(source, x, matrix, first_row, position, (k > 0) & (tile < schedule.tiles), first_span, end_span)


@triton.jit
def _multiply(
    operands: tl.tuple,
    work: Work,
    ring: Ring,
    F: tl.constexpr,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The CTA's tiles from `work` on, with `wgmma`s that are TOKENS wide. `C` is the Config."""
    arranged, w, out, routing, partials, m, n, _nbytes, _token_tiles, splits, schedule, turns = operands
    DTYPE: tl.constexpr = arranged.dtype.element_ty
    PER_STAGE: tl.constexpr = 16 // C.x_stages  # a span is 16 wgmmas
    X_BYTES: tl.constexpr = 2 * TOKENS * SPAN
    W_BYTES: tl.constexpr = C.rows * F.pitch
    w_ring = ring.stages + C.x_spans * X_BYTES
    thread = tl.arange(0, 2 * C.rows)[:, None, None]
    row, column = thread // 4 * 2, paired_column(thread % 4, F.partner)  # a quad takes two adjacent rows

    # Each ring starts one slot short of full.
    for SLOT in tl.static_range(C.w_spans - 1):
        copy_weights(w_ring + SLOT * W_BYTES, ahead(work, None, work.first_span + SLOT), thread, F)
    for SLOT in tl.static_range(C.x_spans * C.x_stages - 1):
        refill(ring, SLOT, ahead(work, None, work.first_span + SLOT // C.x_stages), SLOT % C.x_stages, C, TOKENS)
    scales = load_scales(w, n, (work, work.first_span), row, column, F)

    anchor = hopper.layout_anchor(w.data + 4 * thread, n < 0)
    step = tl.zeros((), tl.uint32)  # counts this CTA's spans
    for turn in range(turns):
        following = _work(operands, turn + 1, F, C) if C.persistent else None
        acc = hopper.zeros(thread, TOKENS // 2)
        for span in range(work.first_span, tl.where(work.exists, work.end_span, work.first_span)):
            address = hopper.wait_for_copies(w_ring + in_ring(step, C.w_spans) * W_BYTES, anchor, C.w_spans - 2)
            present, slot, phase = scales, in_ring(step, C.x_spans) * C.x_stages, (step // C.x_spans).to(tl.int32)
            for K in tl.static_range(0, 16, C.wgmmas):
                if K % 4 == 0:
                    a = weight_operand(w, work.source, address, present, (row, span, column), K // 4, F, DTYPE)
                if K % PER_STAGE == 0:
                    hopper.acquire(ring.barriers + (slot + K // PER_STAGE) * hopper.MBARRIER_BYTES, phase)
                acc = hopper.start_wgmma(acc, a, ring.stages + slot * (X_BYTES // C.x_stages), K, C.wgmmas, DTYPE)
                # If a wgmma were still running at the end of the loop body, ptxas would serialise all of them.
                acc = hopper.wait_for_wgmma(acc, 1 if K + C.wgmmas < 16 else 0)
                if K == 0:  # the tensor cores are busy again, so there is time to reuse the previous span's memory
                    target = w_ring + in_ring(step + C.w_spans - 1, C.w_spans) * W_BYTES
                    copy_weights(target, ahead(work, following, span + C.w_spans - 1), thread, F)
                    scales = load_scales(w, n, ahead(work, following, span + 1), row, column, F)
                    last = in_ring(step + C.x_spans - 1, C.x_spans) * C.x_stages + C.x_stages - 1
                    refill(ring, last, ahead(work, following, span + C.x_spans - 1), C.x_stages - 1, C, TOKENS)
                    let_next_kernel_start((span + 1 == work.end_span) & (turn + 1 == turns), PDL)
                elif K % PER_STAGE == 0:
                    later = ahead(work, following, span + C.x_spans)
                    refill(ring, slot + K // PER_STAGE - 1, later, K // PER_STAGE - 1, C, TOKENS)
            step += 1

        acc = with_row_scales(acc, w, rows_in_w(work, row, n), work.exists, F)
        if C.persistent:
            if work.end_span < schedule.spans:
                stream_k.hand_over(partials, acc, thread)
            else:
                acc = stream_k.add_earlier_spans(partials, acc, thread, schedule, work.first_span)
                store_accumulator(out, acc, thread, True, work.position, work.first_row, m, n, routing)
            work = following  # type: ignore[assignment]
        elif routing.order is not None or splits == 1:
            store_accumulator(out, acc, thread, True, work.position, work.first_row, m, n, routing)
        else:
            store_sum_of_splits(out, acc, ring.stages, thread, 0, splits, work.position, work.first_row, m, n, routing)
