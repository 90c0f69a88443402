"""The decoder for `nf4`, `fp4` and `int8`: `code[q[i]] * absmax[i // block_size]` over the flattened tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.conversions import fields, gather, look_up, rounded_product
from lowbit.triton_kernels.formats.registers import bytes_at, interleave, load_words
from lowbit.triton_kernels.formats.runs import SPAN, Place, Run


class Tables(NamedTuple):
    """A matrix in a bitsandbytes format, as a kernel's argument. Block sizes are given as powers of two."""

    k: int
    data: tl.tensor
    code: tl.tensor
    absmax: tl.tensor
    block_shift: int
    nested_code: tl.tensor | None = None
    nested_absmax: tl.tensor | None = None
    offset: tl.tensor | None = None
    nested_shift: int | None = None


@triton.jit
def read_tables(w: Tables, at: Place, F: tl.constexpr) -> Run:
    """For rows of a multiple of 16 weights, in which no run crosses the end of a block."""
    column = at.span * SPAN + at.column
    if F.overhang:
        first = at.row * w.k + tl.minimum(column + at.STEP, w.k - at.LENGTH)
        block = first >> w.block_shift
    else:  # rows start on a multiple of 32, so runs in the same 32 weights share the load of their scale
        first = at.row * w.k + column + at.STEP
        block = at.row * w.k + column + at.STEP // 32 * 32 >> w.block_shift

    BYTES: tl.constexpr = at.LENGTH * F.bits // 8
    if BYTES < 4:
        packed = bytes_at(w.data, first >> 1, F)
    else:
        packed = load_words(
            w.data + (first >> (2 if at.LENGTH == 4 else 3 if at.LENGTH == 8 else 4)) * BYTES, BYTES // 4, BYTES, F
        )
    return Run(table_values(w, packed, F, BYTES < 4), _scale(w, block), 0.0)


@triton.jit
def table_values(w: Tables, packed: tl.tensor, F: tl.constexpr, HALF_WORD: tl.constexpr = False) -> tl.tensor:
    if F.bits == 8:
        return gather(w.code, fields(packed, 8) & 255)
    else:
        pairs = interleave(packed, packed >> 8) if HALF_WORD else fields(packed, 8)
        return look_up(gather, w.code, interleave(pairs >> 4, pairs))  # the high nibble comes first


@triton.jit
def read_tables_singly(w: Tables, at: Place, F: tl.constexpr) -> Run:
    """For rows of any length. Each weight finds its own byte and scale, which is slow."""
    column = at.span * SPAN + at.column + at.STEP + tl.arange(0, at.LENGTH)[None, None, :]
    index = at.row * w.k + tl.minimum(column, w.k - 1)
    if F.bits == 8:
        code = gather(w.data, index)
    else:
        code = gather(w.data, index >> 1) >> (~index & 1).to(tl.int32) * 4 & 15
    return Run(gather(w.code, code) * _scale(w, index >> w.block_shift), 1.0, 0.0)


@triton.jit
def scale_parts(w: Tables, block: tl.tensor, PINNED: tl.constexpr = False) -> tl.tuple:
    """The loads for a block's scale that may miss the cache."""
    absmax = gather(w.absmax, block, PINNED)
    if w.nested_code is None:
        return (absmax,)
    else:
        return absmax, gather(w.nested_absmax, block >> w.nested_shift, PINNED)


@triton.jit
def scale_from(w: Tables, parts: tl.tuple) -> tl.tensor:
    if w.nested_code is None:
        return parts[0]
    else:
        return rounded_product(gather(w.nested_code, parts[0]), parts[1]) + gather(w.offset, 0)


@triton.jit
def _scale(w: Tables, block: tl.tensor) -> tl.tensor:
    return scale_from(w, scale_parts(w, block))
