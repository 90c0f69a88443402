"""The copies that run ahead of `staged`, from span to span and on into a persistent CTA's next tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.runs import SPAN
from lowbit.triton_kernels.formats.staging import Source, copy_span, scales_ahead
from lowbit.triton_kernels.ptx import hopper


class Work(NamedTuple):
    """A range of spans of one tile. `exists` is false past the last tile, and for an absent expert."""

    source: Source
    x: tl.tensor
    matrix: tl.tensor
    first_row: tl.tensor
    position: tl.tensor
    exists: tl.tensor
    first_span: tl.tensor
    end_span: tl.tensor


class Ring(NamedTuple):
    """The stages of x in shared memory, and their mbarriers."""

    stages: tl.tensor
    barriers: tl.tensor


@triton.jit
def ahead(work: Work, following: Work, span: tl.tensor) -> tuple[Work, tl.tensor]:
    """Where to copy from, and the span there. One past the end of `work` lies in `following`."""
    own = span < work.end_span
    if following is None:
        return Work(work.source, work.x, work.matrix, work.first_row, work.position, work.exists & own, 0, 0), span
    else:
        source = Source(
            tl.where(own, work.source.data, following.source.data),
            tl.where(own, work.source.skew, following.source.skew),
            work.source.row_bytes,
            tl.where(own, work.source.size, following.source.size),
        )
        x, first_row = tl.where(own, work.x, following.x), tl.where(own, work.first_row, following.first_row)
        either = Work(source, x, work.matrix, first_row, work.position, own | following.exists, 0, 0)
        return either, tl.where(own, span, span - work.end_span + following.first_span)


@triton.jit
def in_ring(step: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return (step % LENGTH).to(tl.int32)


@triton.jit
def copy_weights(target: tl.tensor, at: tl.tuple, thread: tl.tensor, F: tl.constexpr) -> None:
    work, span = at
    copy_span(work.source, target, thread // 32 * 16, thread % 32, span, work.exists, F)


@triton.jit
def load_scales(
    w: tl.tuple, n: tl.tensor, at: tl.tuple, row: tl.tensor, column: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    work, span = at
    return scales_ahead(w, rows_in_w(work, row, n), span * SPAN + column, F)


@triton.jit
def rows_in_w(work: Work, row: tl.tensor, n: tl.tensor) -> tl.tuple:
    """For `row` of the tile and the next one."""
    row += work.first_row
    return work.matrix + tl.minimum(row, n - 1), work.matrix + tl.minimum(row + 1, n - 1)


@triton.jit
def refill(
    ring: Ring, slot: tl.tensor, at: tl.tuple, STAGE: tl.constexpr, CONFIG: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    """Releases a slot of the ring, to be filled with one stage of a span."""
    SIZE: tl.constexpr = TOKENS * SPAN // CONFIG.x_stages
    work, span = at
    barrier, target = ring.barriers + slot * hopper.MBARRIER_BYTES, ring.stages + slot * 2 * SIZE
    source = work.x + tl.cast(span, tl.int64) * (TOKENS * SPAN) + STAGE * SIZE
    hopper.release(barrier, target, source, work.exists, 2 * SIZE, CONFIG.rows // 16)
