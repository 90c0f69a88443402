"""Reads the fields of GGML blocks. Every load is of aligned 32-bit words, which Triton can vectorise and prefetch."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.registers import concatenate, load_run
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
    ALIGNMENT: tl.constexpr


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
    return F.decode(Block(w.data, start, at.column % F.block_size, at.STEP % F.block_size, at.LENGTH, F.alignment), F)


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
    return bytes_at(block.data, block.start + FIELD + byte) >> index // GROUP % PER_BYTE * WIDTH & (1 << WIDTH) - 1


@triton.jit
def half(block: Block, FIELD: tl.constexpr) -> tl.tensor:
    return widen_half(bytes_at(block.data, block.start + FIELD))


@triton.jit
def widen_half(word: tl.tensor) -> tl.tensor:
    """The float16 in the low half of a word, as float32."""
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def bytes_at(data: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The aligned word that holds a byte, shifted so that this byte is its lowest."""
    return load_words(data, offset >> 2, 1, 1) >> (offset & 3).to(tl.int32) * 8


@triton.jit
def words(block: Block, FIELD: tl.constexpr, COUNT: tl.constexpr, index: tl.tensor = 0) -> tl.tensor:
    """The `index`th COUNT words from byte FIELD of the block."""
    ALIGNMENT: tl.constexpr = (block.ALIGNMENT | FIELD) & -(block.ALIGNMENT | FIELD)
    if ALIGNMENT >= 4:
        pointer = block.data + block.start + index * (4 * COUNT) + FIELD
        return load_run(pointer.to(tl.pointer_type(tl.int32)), COUNT, ALIGNMENT // 4, None, True)
    else:
        start = block.start + FIELD % 4
        skew = (start & 3).to(tl.int32)
        return _realigned(block.data, (start >> 2) + index * COUNT, skew, FIELD // 4, COUNT, FIELD // 4 + COUNT)


@triton.jit
def load_words(data: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """The `index`th COUNT words of `data`."""
    return load_run((data + index * (4 * COUNT)).to(tl.pointer_type(tl.int32)), COUNT, VECTOR)


@triton.jit
def _realigned(
    data: tl.tensor, word: tl.tensor, skew: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """COUNT words that start `skew` bytes after word `word + FIRST`, each cut out of two aligned ones."""
    if COUNT > 1:
        first = _realigned(data, word, skew, FIRST, COUNT // 2, END)
        return concatenate(first, _realigned(data, word, skew, FIRST + COUNT // 2, COUNT // 2, END))
    else:
        following = word + (FIRST + 1)
        if FIRST + 1 == END:  # with no skew this word is not needed, and may lie past the tensor's end
            following -= (skew == 0).to(tl.int32)
        low = load_words(data, word + FIRST, 1, 1).to(tl.uint32, bitcast=True).to(tl.int64)
        return ((load_words(data, following, 1, 1).to(tl.int64) << 32 | low) >> 8 * skew).to(tl.int32)
