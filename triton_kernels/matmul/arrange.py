"""The small kernel before `staged` and `tiled`, which permutes x's columns to match the decoded weights.

Each thread decodes four runs of a span straight into its registers of the `mma` A operand, which fixes a permutation of
k. This kernel applies the same one to x. It also pads x, gathers each expert's tokens and zeroes the split-K counters.
"""

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.triton_kernels.formats import decoder
from lowbit.triton_kernels.formats.runs import SPAN
from lowbit.triton_kernels.matmul.operands import Routing, row_of_x, tile_count, token_at
from lowbit.triton_kernels.ptx.intrinsics import pass_launch_on, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

LINES = tl.constexpr(16)  # tokens for each CTA
# An expert's last tile is seldom full. From this size on, `staged` runs it with half the tokens, or with the fewest.
SHRINKS_FROM, FEWEST_TOKENS = tl.constexpr(128), tl.constexpr(32)


def arrange(
    plan: Plan,
    x: Buffer,
    m: int,
    format: str,
    tokens: int,
    counters: Buffer | None,
    routing: Routing,
    swizzled: bool = False,
    adjacent: int = 2,
) -> Buffer:
    """Gives x as `[token tile, span, token, SPAN]`. If `swizzled`, each span is four tiles for `start_wgmma`."""
    k, partner = x.shape[1], decoder(format, 0, 256).partner.value
    lines = tile_count(m, tokens, routing) * cdiv(k, 256) * tokens
    arranged = plan.empty([lines * 256], x.dtype)
    plan.launch(
        arrange_x, (lines // LINES.value,), x, arranged, counters, routing, *x.strides, m, k, tokens,
        counters.size if counters else 0, PARTNER=partner, SWIZZLED=swizzled, ADJACENT=adjacent, num_warps=4,
    )  # fmt: skip
    return arranged


@triton.jit(do_not_specialize=["m", "counter_count"])
def arrange_x(
    x: tl.tensor,
    arranged: tl.tensor,
    counters: "tl.tensor | None",
    routing: Routing,
    token_stride: tl.tensor,
    column_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    tile_tokens: tl.tensor,
    counter_count: tl.tensor,
    PARTNER: tl.constexpr,
    SWIZZLED: tl.constexpr,
    ADJACENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA copies one span of LINES tokens."""
    if SWIZZLED:  # `staged` may start, and set up its rings
        pass_launch_on(PDL)
    else:
        wait_for_previous_kernel(PDL)
    if counters is not None:
        for first in range(tl.program_id(0) * 128, counter_count, tl.num_programs(0) * 128):
            tl.store(counters + first + tl.arange(0, 128), 0, first + tl.arange(0, 128) < counter_count)

    slab, spans = tl.program_id(0) // (tile_tokens // LINES), tl.cdiv(k, SPAN)
    position, span, first_line = (
        slab // spans * tile_tokens,
        slab % spans,
        tl.program_id(0) % (tile_tokens // LINES) * LINES,
    )
    line, column = first_line + tl.arange(0, LINES), span * SPAN + tl.arange(0, SPAN)[None, :]
    token = token_at(position + line[:, None], m, routing)
    tokens = tokens_in_tile(position, routing, tile_tokens) if SWIZZLED else tile_tokens
    if first_line < tokens:
        source = x + row_of_x(token, routing) * token_stride + column.to(tl.int64) * column_stride
        values = tl.load(source, (token >= 0) & (column < k), 0.0)
        # (half, lane, run, lane, piece) becomes (half, run, piece, lane): `mma` takes ADJACENT columns from each lane.
        pieces = values.reshape(LINES, 2, 64 // PARTNER, 2, PARTNER // 16, 16 // ADJACENT, ADJACENT)
        ordered = pieces.permute(0, 1, 3, 5, 2, 4, 6)
        own, chunk = line[:, None, None], tl.arange(0, SPAN // 8)[None, :, None]
        place = (chunk // 8 * tokens + own) * 8 + (chunk ^ own) % 8 if SWIZZLED else own * (SPAN // 8) + chunk
        target = arranged + (position.to(tl.int64) * spans + span * tokens) * SPAN + 8 * place
        tl.store(target + tl.arange(0, 8)[None, None, :], ordered.reshape(LINES, SPAN // 8, 8))


@triton.jit
def tokens_in_tile(position: tl.tensor, routing: Routing, tile_tokens: tl.tensor) -> tl.tensor:
    """How many rows of x `staged` takes for the tile at `position`."""
    tokens = tile_tokens
    if routing.order is not None:
        order = routing.order + position
        if tile_tokens >= SHRINKS_FROM:
            tokens = tl.where(tl.load(order + tile_tokens // 2) >= 0, tile_tokens, tile_tokens // 2)
            tokens = tl.where(tl.load(order + FEWEST_TOKENS) >= 0, tokens, FEWEST_TOKENS)
        tokens = tl.where(tl.load(order) >= 0, tokens, 0)
    return tokens
