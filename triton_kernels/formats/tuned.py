"""Quicker readers for common layouts. Each is chosen by the part of a declaration that it reads, in any format."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl

from lowbit.formats import BlockFormat, Float, Int, Table, builtin, codebooks
from lowbit.formats.nodes import Bits, Stored
from lowbit.triton_kernels.formats import lattices
from lowbit.triton_kernels.formats.blocks import Block, chunks, numbers, shift_of
from lowbit.triton_kernels.formats.conversions import byte_of, bytes_less, e4m3_bytes, pick_bytes, widen_float
from lowbit.triton_kernels.formats.loads import Field, run_loads
from lowbit.triton_kernels.formats.readers import piece_loads, read_by_shuffle, read_code
from lowbit.triton_kernels.formats.registers import load_words, split4, stacked, unstacked

# The first whose condition holds is taken.
NUMBER_READERS: list[tuple[Callable[[BlockFormat, Stored], bool], Any]] = []
FACTOR_READERS: list[tuple[Callable[[BlockFormat], bool], Any]] = []


def _reader(readers: list[Any], condition: Callable[..., bool]) -> Callable[[Any], Any]:
    def register(read: Any) -> Any:
        readers.append((condition, read))
        return read

    return register


def _fills_bytes(format: BlockFormat, piece: Any) -> bool:
    """Whether four consecutive numbers lie at the same place in the four bytes of a word."""
    location = format.locate(piece)
    return location.strides[:2] == (8, 16) and run_loads(Field(location, 0, 0, 0), 0, 4).chunk_bits.value == 2


def _is_bit_string(format: BlockFormat, piece: Bits) -> bool:
    return piece.width <= 2 and format.locate(piece).strides[:4] == tuple(piece.width << bit for bit in range(4))


def shift_and_zero(number: Stored) -> tuple[int, int] | None:
    """If each code stands for `(code << shift) - zero`, and `code << shift` is below 128."""
    if isinstance(number, Float) or number.group > 1 or getattr(number, "per_tensor", False):
        return None
    zero, codes = -int(number.entries[0]), np.arange(2**number.width)
    shifts = (shift for shift in range(8 - number.width) if np.array_equal((codes << shift) - zero, number.entries))
    return next(((shift, zero) for shift in shifts if zero in range(128)), None)


def _has_small_codes(format: BlockFormat, number: Stored) -> bool:
    return (
        number is format.values
        and (line := shift_and_zero(number)) is not None
        and format.signs is None
        and not isinstance(format.zero_point, Table)
        and not (line[1] and (format.minimum or format.zero_point))
        and all(_fills_bytes(format, piece) or _is_bit_string(format, piece) for piece in number.pieces)  # type: ignore[arg-type]
    )


@_reader(NUMBER_READERS, _has_small_codes)
@triton.jit
def read_small_codes(block: Block, N: tl.constexpr) -> tl.tensor:
    """Unlike other readers it leaves the codes as integers, four to a word, for kernels to convert as suits them."""
    codes = _piece_in_bytes(block, N, 0)
    for PIECE in tl.static_range(1, N.pieces):
        codes |= _piece_in_bytes(block, N, PIECE)
    return codes


@triton.jit
def _piece_in_bytes(block: Block, N: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = piece_loads(N, PIECE, block.STEP, block.LENGTH)
    BELOW: tl.constexpr = N.bits_below[PIECE]
    words = numbers(block, L, 2)
    if L.strides[0] == 1:  # the product moves four neighbouring bits into four bytes
        return (words & 15) * (0x00204081 << BELOW) & 0x01010101 << BELOW
    elif L.strides[0] == 2:  # two products, since the terms of a single one would overlap
        return ((words & 255) * 0x1001 & 0x000F000F) * (0x41 << BELOW) & 0x03030303 << BELOW
    else:
        return (words & 0x01010101 * N.piece_masks[PIECE]) << BELOW


_reader(NUMBER_READERS, lattices.is_lattice)(lattices.read_lattice)


def _is_small_table(format: BlockFormat, number: Stored) -> bool:
    """Whether nibbles stand for integers within ±63, and so can become small codes."""
    if number is not format.values or not isinstance(number, Table) or number.per_tensor or number.group > 1:
        return False
    piece, entries = number.pieces[0], number.entries
    if not isinstance(piece, Bits) or not piece.width == number.width == 4:
        return False
    location = format.locate(piece)
    return (
        format.parts.keys() <= {"values", "scale", "sub_scale"}
        and _fills_bytes(format, piece)
        and not any(bits % 4 for bits in (location.start, *location.strides))
        and set(entries.tolist()) <= set(range(-63, 64))
        and not np.signbit(entries[entries == 0]).any()
    )


@_reader(NUMBER_READERS, _is_small_table)
@triton.jit
def read_small_table(block: Block, N: tl.constexpr) -> tl.tensor:
    """`prmt` looks up both nibbles of a word's bytes, so the two runs that share the word share that work."""
    L: tl.constexpr = piece_loads(N, 0, block.STEP, block.LENGTH)
    words = unstacked(chunks(block, L, False))
    codes: tl.tuple = ()
    for CHUNK in tl.static_range(L.count):
        nibbles, flipped = words[CHUNK], words[CHUNK] ^ ~0x77777777
        first, second = _look_up_four(nibbles, flipped, N), _look_up_four(nibbles >> 16, flipped >> 16, N)
        codes += (pick_bytes(first, second, tl.zeros_like(first) + 0x6420 + shift_of(block, L, CHUNK) // 4 * 0x1111),)
    return stacked(codes)


@triton.jit
def _look_up_four(nibbles: tl.tensor, flipped: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """A nibble from 8 on picks 0, since no code has a sign bit. Where that bit is `flipped`, the rest pick 0."""
    zeros = tl.zeros_like(nibbles)
    lower = pick_bytes(zeros + N.words[0], zeros + N.words[1], nibbles)
    return lower + pick_bytes(zeros + N.words[2], zeros + N.words[3], flipped)


def _are_bytes(format: BlockFormat, number: Stored) -> bool:
    return number is format.values and number.pieces[0].width == 8 and _fills_bytes(format, number.pieces[0])


@_reader(NUMBER_READERS, lambda format, number: isinstance(number, Int) and _are_bytes(format, number))
@triton.jit
def read_bytes(block: Block, N: tl.constexpr) -> tl.tensor:
    words = chunks(block, piece_loads(N, 0, block.STEP, block.LENGTH))
    return bytes_less(words ^ ~0x7F7F7F7F, 128) if N.signed else bytes_less(words, N.zero)  # the flip adds 128


def _are_e4m3_bytes(format: BlockFormat, number: Stored) -> bool:
    is_e4m3 = isinstance(number, Float) and number.dtype == "float8_e4m3fn" and not number.negated
    return is_e4m3 and _are_bytes(format, number)


@_reader(NUMBER_READERS, _are_e4m3_bytes)
@triton.jit
def read_e4m3_bytes(block: Block, N: tl.constexpr) -> tl.tensor:
    return e4m3_bytes(chunks(block, piece_loads(N, 0, block.STEP, block.LENGTH)))


def _fits_a_warp(format: BlockFormat, number: Stored) -> bool:
    """A shuffle also converts a small Int in fewer instructions than the integer conversion does."""
    return number.width <= 5 and number.group == 1 and (isinstance(number, Table) or number is format.values)


_reader(NUMBER_READERS, _fits_a_warp)(read_by_shuffle)


@_reader(NUMBER_READERS, lambda _, n: isinstance(n, Table) and np.array_equal(n.table, codebooks.POWERS_OF_TWO))
@triton.jit
def read_power_of_two(block: Block, N: tl.constexpr) -> tl.tensor:
    """2^(e − 128), whose two smallest values are subnormal."""
    e = read_code(block, N) & 255
    return tl.where(e < 2, 1 << 21 << (e & 1), e - 1 << 23).to(tl.float32, bitcast=True)


def _layout_of_factors(format: BlockFormat) -> list[Any]:
    """Equal in two formats whose factors are stored alike."""
    return [
        (role, type(part), part.entries.tobytes(), [isinstance(p, Bits) and format.locate(p) for p in part.pieces])
        for role, part in format.factors.items()
        if isinstance(part, Int) or (isinstance(part, Float) and part.width == 16)
    ]


def _starts_with_six_bit_factors(format: BlockFormat) -> bool:
    pattern = BlockFormat("", 256, {"d": 2, "m": 2, "s": 12}, values=format.values, **builtin.SIX_BIT_FACTORS)  # type: ignore[arg-type]
    is_aligned = format.block_size == 256 and format.block_bytes % 16 == 0
    return is_aligned and _layout_of_factors(format) == _layout_of_factors(pattern)


@_reader(FACTOR_READERS, _starts_with_six_bit_factors)
@triton.jit
def read_six_bit_factors(block: Block, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One load brings all of a block's factors, and four sub-blocks' bits are joined at a time."""
    halves, scales, minima, rest = split4(load_words(block.data + block.start, 4, 16, F))
    early = block.column + block.STEP // 128 * 128 < 128
    scales = tl.where(early, scales & 0x3F3F3F3F, rest & 0x0F0F0F0F | scales >> 2 & 0x30303030)
    minima = tl.where(early, minima & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | minima >> 2 & 0x30303030)
    shift = block.column // 32 % 4 * 8
    BYTE: tl.constexpr = block.STEP // 32 % 4
    d, m = widen_float(halves, "float16"), widen_float(halves >> 16, "float16")
    return d * byte_of(scales >> shift, BYTE), m * byte_of(minima >> shift, BYTE)
