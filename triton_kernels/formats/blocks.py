"""Loads bit fields from a block, as `loads.py` plans. Every load is of aligned 32-bit words, however the blocks lie."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.registers import bytes_at, concatenate, interleave, load_words, stacked


class Block(NamedTuple):
    """The block `start` bytes into `data`, and the run of LENGTH weights at `column + STEP` within it.

    Only the bits of `column` and STEP below the block's size count. `sides` is what `sides.py` has loaded for the run.
    """

    w: tl.tuple
    data: tl.tensor
    start: tl.tensor
    column: tl.tensor
    sides: tl.tuple
    STEP: tl.constexpr
    LENGTH: tl.constexpr
    F: tl.constexpr


@triton.jit
def numbers(block: Block, L: tl.constexpr, PACKED_BITS: tl.constexpr = 0) -> tl.tensor:
    """The run's numbers, each in the low bits of a word with other bits above it.

    With PACKED_BITS, `2**PACKED_BITS` consecutive numbers stay together in a word, as far apart as in the block.
    """
    words = chunks(block, L)
    for BIT in tl.static_range(L.chunk_bits - 1, PACKED_BITS - 1, -1):
        if L.strides[BIT] < 0:
            words = interleave(words >> -L.strides[BIT], words)
        else:
            words = interleave(words, words >> L.strides[BIT])
    return words


@triton.jit
def chunks(block: Block, L: tl.constexpr, SHIFTED: tl.constexpr = True) -> tl.tensor:
    """A word for each chunk of the run. The chunk's lowest bit is at bit 0 if SHIFTED, and else at `shift_of`."""
    if block.F.staged and L.alignment == 16:  # the same sum, but ptxas then schedules Q4_K's `wgmma` loop 8% faster
        data = block.data + _plus_terms(0, block.column, L.word_terms)
    else:
        data = _plus_terms(block.data, block.column, L.word_terms)
    start = _plus_terms(block.start, block.column, L.byte_terms)
    if L.dense:
        words = words_at(data, start, L.origins[0], L.count, L, block.F)
        words = _shifted(words, block.column, L.shifts[0], L) if SHIFTED else words
    else:
        each: tl.tuple = ()
        for CHUNK in tl.static_range(L.count):
            word = _some_bytes(data, start, L.origins[CHUNK], L.sizes[CHUNK], L, block.F)
            each += (_shifted(word, block.column, L.shifts[CHUNK], L) if SHIFTED else word,)
        words = stacked(each)
    return words


@triton.jit
def shift_of(block: Block, L: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return _plus_terms(L.shifts[CHUNK], block.column, L.shift_terms)


@triton.jit
def words_at(
    data: tl.tensor, start: tl.tensor, BYTE: tl.constexpr, COUNT: tl.constexpr, L: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """COUNT words from `start + BYTE` on. `start` is a multiple of `L.alignment`, and `L.room` bytes follow it."""
    ALIGNMENT: tl.constexpr = _gcd(L.alignment, BYTE)
    if ALIGNMENT >= 4:
        return load_words(data + start + BYTE, COUNT, ALIGNMENT, F)
    else:
        return _realigned(data, start + BYTE % 4, BYTE // 4, COUNT, L.room - BYTE % 4, F)


@triton.jit
def _some_bytes(
    data: tl.tensor, start: tl.tensor, BYTE: tl.constexpr, SIZE: tl.constexpr, L: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """A word whose lowest bytes are the SIZE at `start + BYTE`. Neighbouring calls share their loads."""
    if L.alignment < 4 and _gcd(L.alignment, BYTE) >= SIZE:  # they lie in one aligned word
        return bytes_at(data, start + BYTE, F)
    else:
        low = words_at(data, start, BYTE // 4 * 4, 1, L, F)
        if BYTE % 4 + SIZE > 4:
            return _funnel(low, words_at(data, start, BYTE // 4 * 4 + 4, 1, L, F), BYTE % 4 * 8)
        else:
            return low >> BYTE % 4 * 8


@triton.jit
def _realigned(
    data: tl.tensor, start: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, ROOM: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """COUNT words from word FIRST after `start`, each cut out of two aligned ones. The block ends ROOM bytes on."""
    if COUNT > 1:
        first = _realigned(data, start, FIRST, COUNT // 2, ROOM, F)
        return concatenate(first, _realigned(data, start, FIRST + COUNT // 2, COUNT // 2, ROOM, F))
    else:
        LEFT: tl.constexpr = ROOM - 4 * FIRST
        aligned, skew = data + (start >> 2) * 4, (start & 3).to(tl.int32)
        low = load_words(aligned + 4 * FIRST, 1, 4, F)
        if LEFT == 1:
            return low >> 8 * skew
        else:
            following = aligned + 4 * (FIRST + 1)
            if LEFT <= 4:  # where the block ends in this word, the next may lie past the tensor's end
                following -= (skew <= 4 - LEFT).to(tl.int32) * 4
            return _funnel(low, load_words(following, 1, 4, F), 8 * skew)


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)) >> shift).to(tl.int32)


@triton.jit
def _shifted(words: tl.tensor, column: tl.tensor, SHIFT: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    if _length(L.shift_terms):
        # Runs that differ only in SHIFT then share the first shift, unless that could be negative.
        if _goes_back(L.shift_terms):
            return words >> _plus_terms(SHIFT, column, L.shift_terms)
        else:
            return words >> _plus_terms(0, column, L.shift_terms) >> SHIFT
    elif SHIFT:
        return words >> SHIFT
    else:
        return words


@triton.jit
def _plus_terms(total: tl.tensor, column: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    for TERM in tl.static_range(_length(TERMS)):
        total = total + (column >> _item(TERMS, TERM, 0) & _item(TERMS, TERM, 1)) * _item(TERMS, TERM, 2)
    return total


@triton.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.constexpr_function
def _length(terms: Any) -> int:
    return len(terms)


@triton.constexpr_function
def _item(terms: Any, term: int, place: int) -> int:
    return terms[term][place]


@triton.constexpr_function
def _goes_back(terms: Any) -> bool:
    return any(term[2] < 0 for term in terms)
