"""One decoder for each GGML format. `F.d`, `F.qs` and so on are the offsets of the block's fields."""

import numpy as np
import triton
import triton.language as tl

from lowbit import code_tables
from lowbit.triton_kernels.formats.blocks import Block, codes, field, half, sub_block_field, widen_half, words
from lowbit.triton_kernels.formats.conversions import byte_of, fields, look_up, signed_bytes
from lowbit.triton_kernels.formats.registers import split4
from lowbit.triton_kernels.formats.runs import Run

# Sixteen signed bytes as two integers, which a kernel can hold as constants.
IQ4 = tl.constexpr(tuple(code_tables.IQ4.view(np.int64).tolist()))
MXFP4 = tl.constexpr(tuple(code_tables.MXFP4.view(np.int64).tolist()))


@triton.jit
def decode_q4_0(block: Block, F: tl.constexpr) -> Run:
    return Run(codes(block, F.qs, 4, 16), half(block, F.d), 0.0)


@triton.jit
def decode_q4_1(block: Block, F: tl.constexpr) -> Run:
    d, m = _two_halves(words(block, F.d, 1))
    return Run(codes(block, F.qs, 4, 16), d, -m)


@triton.jit
def decode_q5_0(block: Block, F: tl.constexpr) -> Run:
    return Run(codes(block, F.qs, 4, 16) | _fifth_bits(block, F), half(block, F.d), 0.0)


@triton.jit
def decode_q5_1(block: Block, F: tl.constexpr) -> Run:
    d, m = _two_halves(words(block, F.d, 1))
    return Run(codes(block, F.qs, 4, 16) | _fifth_bits(block, F), d, -m)


@triton.jit
def decode_q8_0(block: Block, F: tl.constexpr) -> Run:
    return Run(signed_bytes(codes(block, F.qs, 8, 32)), half(block, F.d), 0.0)


@triton.jit
def decode_q2_k(block: Block, F: tl.constexpr) -> Run:
    d, m = _two_halves(words(block, F.d, 1))
    both = sub_block_field(block, F.s, 8, 16, 16)
    return Run(codes(block, F.qs, 2, 32), d * (both & 15), m * (both >> 4))


@triton.jit
def decode_q3_k(block: Block, F: tl.constexpr) -> Run:
    scale = sub_block_field(block, F.sl, 4, 8, 16) | sub_block_field(block, F.sh, 2, 4, 16) << 4
    return Run(codes(block, F.qs, 2, 32) | codes(block, F.qh, 1, 32) << 2, half(block, F.d) * (scale - 32), 0.0)


@triton.jit
def decode_q4_k(block: Block, F: tl.constexpr) -> Run:
    scale, minimum = _six_bit_scales(block, F)
    return Run(codes(block, F.qs, 4, 32), scale, minimum)


@triton.jit
def decode_q5_k(block: Block, F: tl.constexpr) -> Run:
    scale, minimum = _six_bit_scales(block, F)
    return Run(codes(block, F.qs, 4, 32) | codes(block, F.qh, 1, 32) << 4, scale, minimum)


@triton.jit
def decode_q6_k(block: Block, F: tl.constexpr) -> Run:
    scale = half(block, F.d) * sub_block_field(block, F.s, 8, 16, 16).to(tl.int8)
    return Run(codes(block, F.qs, 4, 64) | codes(block, F.qh, 2, 32) << 4, scale, 0.0)


@triton.jit
def decode_iq4_nl(block: Block, F: tl.constexpr) -> Run:
    return Run(_table_values(block, F, IQ4), half(block, F.d), 0.0)


@triton.jit
def decode_iq4_xs(block: Block, F: tl.constexpr) -> Run:
    scale = sub_block_field(block, F.sl, 4, 1, 32) | sub_block_field(block, F.sh, 2, 1, 32) << 4
    return Run(_table_values(block, F, IQ4), half(block, F.d) * (scale - 32), 0.0)


@triton.jit
def decode_mxfp4(block: Block, F: tl.constexpr) -> Run:
    e = field(block, F.e) & 255
    # The scale is 2^(e − 128). Its two smallest values are subnormal.
    scale = tl.where(e < 2, 1 << 21 << (e & 1), e - 1 << 23).to(tl.float32, bitcast=True)
    return Run(_table_values(block, F, MXFP4), scale, 0.0)


@triton.jit
def _two_halves(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return widen_half(word), widen_half(word >> 16)


@triton.jit
def _fifth_bits(block: Block, F: tl.constexpr) -> tl.tensor:
    """Bit i of `qh` is the fifth bit of weight i. The product moves four of them into four bytes."""
    first = block.column + block.STEP + 4 * tl.arange(0, block.LENGTH // 4)[None, None, :]
    return (words(block, F.qh, 1) >> first & 15) * 0x02040810 & 0x10101010


@triton.jit
def _six_bit_scales(block: Block, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sub-block's scale and minimum. Sub-blocks 4 to 7 keep their top two bits in the spare bits of 0 to 3."""
    halves, scales, minima, rest = split4(words(block, F.d, 4))
    d, m = _two_halves(halves)
    early = block.column + block.STEP // 128 * 128 < 128
    scales = tl.where(early, scales & 0x3F3F3F3F, rest & 0x0F0F0F0F | scales >> 2 & 0x30303030)
    minima = tl.where(early, minima & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | minima >> 2 & 0x30303030)
    shift = block.column // 32 % 4 * 8
    BYTE: tl.constexpr = block.STEP // 32 % 4
    return d * byte_of(scales >> shift, BYTE), m * byte_of(minima >> shift, BYTE)


@triton.jit
def _table_values(block: Block, F: tl.constexpr, TABLE: tl.constexpr) -> tl.tensor:
    return look_up(_table_entry, TABLE, fields(codes(block, F.qs, 4, 16), 8))


@triton.jit
def _table_entry(TABLE: tl.constexpr, index: tl.tensor) -> tl.tensor:
    eight = tl.where(index < 8, tl.full((), TABLE[0], tl.int64), tl.full((), TABLE[1], tl.int64))
    return (eight >> 8 * (index & 7)).to(tl.int8).to(tl.float32)
