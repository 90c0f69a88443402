"""Split-K through global memory, for when there are too few tiles to fill the GPU."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.runtime.plan import Plan

MAX_SPLITS = 8


class SplitK(NamedTuple):
    """The partial sums of each split, and for each tile a count of the splits that have finished."""

    partial: tl.tensor
    arrived: tl.tensor


def split_k_workspace(plan: Plan, tiles: int, splits: int, tile_size: int) -> SplitK:
    partial = plan.empty([tiles * splits * tile_size if splits > 1 else 1], "float32")
    return SplitK(partial, plan.empty([tiles], "int32"))


@triton.jit
def reduce_splits(
    workspace: SplitK, acc: tl.tensor, place: tl.tensor, tile: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Stores this split's `acc` at the offsets `place`. Gives whether it finished last and, if so, the tile's sum.

    The splits are added in the same order whichever CTA does it, so the result is deterministic.
    """
    AT_ONCE: tl.constexpr = 4 if acc.numel <= 8192 else 2  # the loads in flight that registers allow
    last = splits == 1
    if splits > 1:
        partial = workspace.partial + tile * splits * acc.numel + place
        tl.store(partial + split * acc.numel, acc)
        tl.debug_barrier()
        last = tl.atomic_add(workspace.arrived + tile, 1) == splits - 1
        if last:
            acc = tl.zeros_like(acc)
            for first in range(0, splits, AT_ONCE):
                for i in tl.static_range(AT_ONCE):
                    acc += tl.load(partial + (first + i) * acc.numel, first + i < splits, 0.0, cache_modifier=".cg")
    return last, acc
