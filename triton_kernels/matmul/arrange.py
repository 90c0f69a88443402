"""The small kernel before `staged` and `tiled`, which permutes x's columns to match the decoded weights.

Each thread decodes four runs of a span straight into its registers of the `mma` A operand, which fixes a permutation of
k. This kernel applies the same one to x. It also pads x, gathers each expert's tokens and zeroes the split-K counters.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from lowbit.arrays import cdiv
from lowbit.triton_kernels.formats import decoder
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.matmul.operands import Routing, row_of_x, tile_count, token_at
from lowbit.triton_kernels.matmul.split_k import SplitK
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


def arrange(
    plan: Plan, x: Buffer, m: int, format: str, tokens: int, workspace: SplitK, routing: Routing, swizzled: bool = False
) -> Buffer:
    """Gives x as `[token tile, span, token, SPAN]`. If `swizzled`, each span is four tiles for `start_wgmma`."""
    k, partner = x.shape[1], decoder(format, 0, 256).partner.value
    lines = tile_count(m, tokens, routing) * cdiv(k, 256) * tokens
    arranged = plan.empty([lines * 256], x.dtype)
    plan.launch(
        arrange_x, (lines // 16,), x, arranged, workspace.arrived, routing, *x.strides, m, k,
        workspace.arrived.size, PARTNER=partner, TOKENS=tokens, SWIZZLED=swizzled, num_warps=16,
    )  # fmt: skip
    return arranged


@triton.jit(do_not_specialize=["m", "k", "tiles"])
def arrange_x(
    x: tl.tensor,
    arranged: tl.tensor,
    arrived: tl.tensor,
    routing: Routing,
    token_stride: tl.tensor,
    column_stride: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    PARTNER: tl.constexpr,
    TOKENS: tl.constexpr,
    SWIZZLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each CTA copies one span of 16 tokens."""
    wait_for_previous_kernel(PDL)
    if PDL and SWIZZLED:  # earlier kernels are done, so `staged` may start to load its weights
        gdc_launch_dependents()
    for first in range(tl.program_id(0) * 128, tiles, tl.num_programs(0) * 128):
        tl.store(arrived + first + tl.arange(0, 128), 0, first + tl.arange(0, 128) < tiles)

    slab, spans = tl.program_id(0) // (TOKENS // 16), tl.cdiv(k, SPAN)
    line, place = tl.program_id(0) % (TOKENS // 16) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, SPAN)[None, :]
    if SWIZZLED:
        target, place = (place // 64 * TOKENS + line) * 64 + place % 64, place ^ line % 8 * 8
    else:
        target = line * SPAN + place
    token = token_at(slab // spans * TOKENS + line, m, routing)
    # `mma` takes two consecutive values of k from each lane of a quad in turn.
    run, lane, within = place // 64, place // 2 % 4, place // 8 % 8 * 2 + place % 2
    column = slab % spans * SPAN + run // 2 * 128 + run % 2 * PARTNER + paired_column(lane, PARTNER) + within
    source = x + row_of_x(token, routing) * token_stride + column.to(tl.int64) * column_stride
    tl.store(arranged + slab.to(tl.int64) * (TOKENS * SPAN) + target, tl.load(source, (token >= 0) & (column < k), 0.0))
