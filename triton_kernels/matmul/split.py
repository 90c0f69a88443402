"""Shares one tile's range of k among several programs, when there are too few tiles to fill the card."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.runtime.plan import Plan

MAX_PARTS = 8


class Split(NamedTuple):
    """Room for the sums over each part of k, and for each tile a count of the parts that have finished."""

    partial: tl.tensor
    arrived: tl.tensor


def split_for(plan: Plan, tiles: int, parts: int, tile_size: int) -> Split:
    partial = plan.empty([tiles * parts * tile_size if parts > 1 else 1], "float32")
    return Split(partial, plan.empty([tiles], "int32"))


@triton.jit
def add_parts(
    split: Split, total: tl.tensor, place: tl.tensor, tile: tl.tensor, part: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Hands in this part's `total`, whose elements `place` numbers. Gives whether it came last, and then the sum.

    The parts are always added in the same order, whichever does it.
    """
    AT_ONCE: tl.constexpr = 4 if total.numel <= 8192 else 2  # as many loads in flight as there are registers for
    last = parts == 1
    if parts > 1:
        partial = split.partial + tile * parts * total.numel + place
        tl.store(partial + part * total.numel, total)
        tl.debug_barrier()
        last = tl.atomic_add(split.arrived + tile, 1) == parts - 1
        if last:
            total = tl.zeros_like(total)
            for first in range(0, parts, AT_ONCE):
                for i in tl.static_range(AT_ONCE):
                    total += tl.load(partial + (first + i) * total.numel, first + i < parts, 0.0, cache_modifier=".cg")
    return last, total
