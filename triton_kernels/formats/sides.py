"""Loads the numbers that lie outside the blocks. Loading and decoding are apart, so that a kernel can load ahead."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.blocks import Block
from lowbit.triton_kernels.formats.conversions import gather, rounded_product


class ArraySide(NamedTuple):
    """A `SideArray`, for matrices of `n` rows of `k` weights."""

    numbers: tl.tensor
    n: int
    k: int


class AbsmaxSide(NamedTuple):
    """An `Absmax`. Its block sizes are given as their base-2 logarithms."""

    absmax: tl.tensor
    block_shift: int
    nested_code: tl.tensor | None = None
    nested_absmax: tl.tensor | None = None
    offset: tl.tensor | None = None
    nested_shift: int | None = None


@triton.jit
def load_sides(
    w: tl.tuple, row: tl.tensor, column: tl.tensor, F: tl.constexpr, PINNED: tl.constexpr = False
) -> tl.tuple:
    """For the weight at `row` and `column`, a tuple of what each side has loaded."""
    loaded: tl.tuple = ()
    for SIDE in tl.static_range(F.sides):
        loaded += (_load_side(w, row, column, _side(F, SIDE), F, PINNED),)
    return loaded


@triton.jit
def _load_side(
    w: tl.tuple, row: tl.tensor, column: tl.tensor, N: tl.constexpr, F: tl.constexpr, PINNED: tl.constexpr
) -> tl.tuple:
    return N.load(w.sides[N.side], w.k, row, column, N, F, PINNED)


@triton.jit
def load_array(
    side: ArraySide,
    k: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    F: tl.constexpr,
    PINNED: tl.constexpr,
) -> tl.tuple:
    """A tile's size of 0 stands for the whole axis."""
    if F.flattened:
        row, column = (row * k + column) // side.k, (row * k + column) % side.k
    if N.rows == 0:
        row = (row.to(tl.int32) // side.n).to(tl.int64)
    elif N.rows > 1:
        matrix, within = row.to(tl.int32) // side.n, row.to(tl.int32) % side.n
        row = (matrix * ((side.n + N.rows - 1) // N.rows) + within // N.rows).to(tl.int64)
    index = row if N.columns == 0 else row * ((side.k + N.columns - 1) // N.columns) + column // N.columns
    return (gather(side.numbers.to(tl.pointer_type(N.word)), index, PINNED),)


@triton.jit
def read_one(block: Block, N: tl.constexpr) -> tl.tensor:
    """In place of the scale, in a decoder that is `unscaled`."""
    return tl.full((1, 1, 1), 1.0, tl.float32)


@triton.jit
def row_scale(w: tl.tuple, row: tl.tensor, exists: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The scale that `read_one` left out. It is 1 for an absent expert, whose zeros must stay zeros."""
    N: tl.constexpr = F.scale
    return tl.where(exists, load_array(w.sides[0], w.k, row, 0, N, F, False)[0].to(tl.float32, bitcast=True), 1.0)


@triton.jit
def load_absmax(
    side: AbsmaxSide,
    k: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    F: tl.constexpr,
    PINNED: tl.constexpr,
) -> tl.tuple:
    """Only the loads that may miss the cache."""
    block = row * k + column >> side.block_shift
    absmax = gather(side.absmax, block, PINNED)
    if side.nested_code is None:
        return (absmax,)
    else:
        return absmax, gather(side.nested_absmax, block >> side.nested_shift, PINNED)


@triton.jit
def read_absmax(block: Block, N: tl.constexpr) -> tl.tensor:
    side, loaded = block.w.sides[N.side], block.sides[N.side]
    if side.nested_code is None:
        return loaded[0]
    else:
        return rounded_product(gather(side.nested_code, loaded[0]), loaded[1]) + gather(side.offset, 0)


@triton.constexpr_function
def _side(decoder: Any, side: int) -> Any:
    return getattr(decoder, decoder.side_roles.value[side])
