"""Copies a warp's 16 rows of weights into shared memory a span at a time, and decodes them from there.

A copy moves aligned pieces of 16 bytes, with neighbouring lanes on neighbouring pieces. A span that starts within a
piece keeps that skew in shared memory, so the decoders see the same alignments as they do in the tensor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.blocks import Block
from lowbit.triton_kernels.formats.readers import read_run
from lowbit.triton_kernels.formats.runs import SPAN, Place, Run
from lowbit.triton_kernels.formats.sides import load_sides
from lowbit.triton_kernels.ptx.hopper import end_copy_group, start_copy, sync_warp
from lowbit.triton_kernels.runtime.plan import Plan

STAGED_UNIT = 32  # rows are a multiple of this many weights
LONGEST_ROW = 2**22  # so that offsets within a program's rows fit 32 bits


class Source(NamedTuple):
    """A program's rows. They start `skew` bytes after `data`, and the tensor ends `size` bytes after it."""

    data: tl.tensor
    skew: tl.tensor
    row_bytes: tl.tensor
    size: tl.tensor


class Staged(NamedTuple):
    """What `F.read` takes in place of `w`. A Place's rows then count from the program's first.

    `scale` is the run's part of `scales_ahead`.
    """

    w: tl.tuple
    source: Source
    address: tl.tensor
    scale: tl.tuple


def can_stage(plan: Plan, w: QuantizedTensor) -> bool:
    k = w.shape[-1]
    return 0 < k <= LONGEST_ROW and k % STAGED_UNIT == 0 and plan.hopper


@triton.jit
def source_of(w: tl.tuple, first_row: tl.tensor, nbytes: tl.tensor, F: tl.constexpr) -> Source:
    row_bytes = w.k // F.unit * (F.unit // F.block_size * F.block_bytes)
    start = first_row * row_bytes
    size = tl.minimum(nbytes - (start & -16), 2**31 - 16).to(tl.int32)
    return Source(w.data + (start & -16), (start & 15).to(tl.int32), row_bytes, size)


@triton.jit
def copy_span(
    source: Source,
    target: tl.tensor,
    row: tl.tensor,
    lane: tl.tensor,
    span: tl.tensor,
    wanted: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Starts one group of copies: 16 rows from `row` on, of which row `r` goes to `target + r * F.pitch`.

    Whatever would lie past the tensor's end gets bytes that nothing uses.
    """
    PIECES: tl.constexpr = F.pitch // 16
    sync_warp()  # every lane has read what was there
    for FIRST in tl.static_range(0, 16 * PIECES, 32):
        piece = FIRST + lane
        within = tl.minimum(piece % PIECES, F.span_pieces - 1) * 16
        start = tl.minimum(_offset(source, row + piece // PIECES, span, F) + within & -16, source.size - 1 & -16)
        address, pointer = target + row * F.pitch + 16 * piece, source.data + start.to(tl.uint32)
        copied = wanted & (piece < 16 * PIECES)
        if F.ragged:  # by words, since compute-sanitizer holds even a shortened copy of 16 bytes to its full length
            left = source.size - start
            for BYTE in tl.static_range(0, 12, 4):
                start_copy(address + BYTE, pointer + BYTE, copied & (left > BYTE) & (left < 16), 4)
            copied &= left >= 16
        start_copy(address, pointer, copied, 16)
    end_copy_group()


@triton.jit
def scales_ahead(w: tl.tuple, rows: tl.tuple, column: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The numbers that lie outside `data`, for two rows of w: of the pair of runs at `column`, and half a span on."""
    return (
        (_sides_of_pair(w, rows[0], column, F), _sides_of_pair(w, rows[0], column + SPAN // 2, F)),
        (_sides_of_pair(w, rows[1], column, F), _sides_of_pair(w, rows[1], column + SPAN // 2, F)),
    )


@triton.jit
def _sides_of_pair(w: tl.tuple, row: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """One entry if the two runs share their numbers, and otherwise two."""
    loaded: tl.tuple = ()
    if F.sides:
        for STEP in tl.static_range(0, 1 if F.side_columns > F.partner else 2 * F.partner, F.partner):
            in_last_block = w.k - F.block_size + (column + STEP) % F.block_size
            loaded += (load_sides(w, row, tl.minimum(column + STEP, in_last_block), F, True),)
    return loaded


@triton.jit
def read_staged(staged: Staged, at: Place, F: tl.constexpr) -> Run:
    block = at.column // F.block_size + at.STEP // F.block_size
    if F.overhang:
        block = tl.minimum(block, (staged.w.k - at.span * SPAN) // F.block_size - 1)
    start = (_offset(staged.source, at.row, at.span, F) & 15) + block * F.block_bytes
    sides = staged.scale[at.STEP // F.partner % len(staged.scale)] if F.sides else ()
    address = staged.address + at.row * F.pitch
    return read_run(Block(staged.w, address, start, at.column, sides, at.STEP, at.LENGTH, F), F)


@triton.jit
def _offset(source: Source, row: tl.tensor, span: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return source.skew + row * source.row_bytes + span * F.span_bytes
