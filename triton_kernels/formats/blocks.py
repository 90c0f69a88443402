"""Reads the fields of GGML blocks. Every load is of aligned 32-bit words, however the blocks lie."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.registers import bytes_at, concatenate, load_words
from lowbit.triton_kernels.formats.runs import SPAN, Place, Run


class Blocks(NamedTuple):
    """A matrix in a GGML format, as a kernel's argument."""

    k: int
    data: tl.tensor


class Block(NamedTuple):
    """The block `start` bytes into `data`, and the run of LENGTH weights at `column + STEP` within it."""

    data: tl.tensor
    start: tl.tensor
    column: tl.tensor
    STEP: tl.constexpr
    LENGTH: tl.constexpr
    F: tl.constexpr


@triton.jit
def read_blocks(w: Blocks, at: Place, F: tl.constexpr) -> Run:
    PER_SPAN: tl.constexpr = SPAN // F.block_size
    block = at.span * PER_SPAN + at.column // F.block_size + at.STEP // F.block_size
    if F.overhang:
        per_row = w.k // F.block_size
        block = tl.minimum(block, per_row - 1)
    else:  # in this form the compiler sees how a block is aligned
        per_row = w.k // SPAN * PER_SPAN
    start = (at.row * per_row + block) * F.block_bytes
    return F.decode(Block(w.data, start, at.column % F.block_size, at.STEP % F.block_size, at.LENGTH, F), F)


@triton.jit
def codes(block: Block, FIELD: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """The run's WIDTH-bit codes, one to a byte.

    GGML packs GROUP bytes at a time: first the lowest WIDTH bits of each, then the next WIDTH bits of each, and so on.
    """
    PER_BYTE: tl.constexpr = 8 // WIDTH
    byte = block.column // (GROUP * PER_BYTE) * GROUP + block.column % GROUP
    BYTE: tl.constexpr = block.STEP // (GROUP * PER_BYTE) * GROUP + block.STEP % GROUP
    packed = words(block, FIELD + BYTE, block.LENGTH // 4, byte // block.LENGTH)
    if WIDTH == 8:
        return packed
    else:
        shifted = packed >> block.column // GROUP % PER_BYTE * WIDTH >> block.STEP // GROUP % PER_BYTE * WIDTH
        return shifted & 0x01010101 * ((1 << WIDTH) - 1)


@triton.jit
def sub_block_field(
    block: Block, FIELD: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, SUB_BLOCK: tl.constexpr
) -> tl.tensor:
    """The WIDTH-bit number of the run's sub-block, from a field that is packed as `codes` describes."""
    PER_BYTE: tl.constexpr = 8 // WIDTH
    index = block.column // SUB_BLOCK + block.STEP // SUB_BLOCK
    byte = index // (GROUP * PER_BYTE) * GROUP + index % GROUP
    return field(block, FIELD + byte) >> index // GROUP % PER_BYTE * WIDTH & (1 << WIDTH) - 1


@triton.jit
def field(block: Block, offset: tl.tensor) -> tl.tensor:
    """A word whose lowest bits are the block's one-byte or two-byte field at `offset`."""
    return bytes_at(block.data, block.start + offset, block.F)


@triton.jit
def half(block: Block, FIELD: tl.constexpr) -> tl.tensor:
    return widen_half(field(block, FIELD))


@triton.jit
def widen_half(word: tl.tensor) -> tl.tensor:
    """The float16 in the low half of a word, as float32."""
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def words(block: Block, FIELD: tl.constexpr, COUNT: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    """The `index`th COUNT words from byte FIELD of the block."""
    ALIGNMENT: tl.constexpr = (block.F.alignment | FIELD) & -(block.F.alignment | FIELD)
    if ALIGNMENT >= 4:
        return load_words(block.data + block.start + index * (4 * COUNT) + FIELD, COUNT, ALIGNMENT, block.F)
    else:
        start = block.start + FIELD % 4
        aligned = block.data + ((start >> 2) + index * COUNT) * 4
        return _realigned(aligned, (start & 3).to(tl.int32), FIELD // 4, COUNT, FIELD // 4 + COUNT, block.F)


@triton.jit
def _realigned(
    aligned: tl.tensor, skew: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, END: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """COUNT words that start `skew` bytes into word FIRST after `aligned`, each cut out of two aligned ones."""
    if COUNT > 1:
        first = _realigned(aligned, skew, FIRST, COUNT // 2, END, F)
        return concatenate(first, _realigned(aligned, skew, FIRST + COUNT // 2, COUNT // 2, END, F))
    else:
        following = aligned + 4 * (FIRST + 1)
        if FIRST + 1 == END:  # with no skew this word is not needed, and may lie past the tensor's end
            following -= (skew == 0).to(tl.int32) * 4
        low = load_words(aligned + 4 * FIRST, 1, 4, F).to(tl.uint32, bitcast=True).to(tl.int64)
        return ((load_words(following, 1, 4, F).to(tl.int64) << 32 | low) >> 8 * skew).to(tl.int32)
