"""Hands a QuantizedTensor to a kernel: its arrays as one argument, and its decoder as one constant."""

import functools
from typing import Any

from lowbit.formats import FORMATS
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.interpret import Decoder, has_row_scale
from lowbit.triton_kernels.formats.sides import AbsmaxSide, ArraySide
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

_decoder = functools.cache(Decoder)


def decoder(
    format: str, k: int, tile: int, loads: str = "plain", flattened: bool = False, operand: str | None = None
) -> Decoder:
    """For a kernel that covers rows of `k` weights in steps of `tile`, a multiple of SPAN.

    A kernel that rounds the weights for tensor cores names their dtype as `operand`, and must heed `F.unscaled`. Under
    a small scale, float16 weights would be subnormal. They would lose bits, and tensor cores add them less precisely.
    """
    unscaled = operand == "float16" and has_row_scale(FORMATS[format])
    return _decoder(format, k % tile != 0, k % 16 != 0, loads, flattened, unscaled)


def staged_decoder(w: QuantizedTensor, tile: int, operand: str | None = None) -> Decoder:
    loads = "ragged" if w.arrays["data"].nbytes % 16 else "staged"
    return decoder(w.format, w.shape[-1], tile, loads, operand=operand)


def packed(plan: Plan, w: QuantizedTensor, k: int) -> Weights:
    """`w` as rows of `k` weights."""
    data, format = _as_words(plan, w.arrays["data"]), w.declaration
    arrays = {name: plan.contiguous(array) for name, array in w.arrays.items() if name != "data"}
    if not format.flat:
        sides = (ArraySide(arrays[side.name], *(1, *w.shape)[-2:]) for side in format.side_arrays.values())
        return Weights(k, data, None, tuple(sides))
    absmax = AbsmaxSide(arrays["absmax"], _log2(w.block_size))
    if w.nested_block_size:
        nested: dict[str, Any] = {name: arrays[name] for name in ("nested_code", "nested_absmax", "offset")}
        absmax = absmax._replace(**nested, nested_shift=_log2(w.nested_block_size))
    return Weights(k, data, arrays["code"], (absmax,))


def _as_words(plan: Plan, array: Buffer) -> Buffer:
    """The array itself when it is whole aligned words, as a model's tensors are. An odd view or size is copied."""
    if array.is_aligned and array.nbytes % 4 == 0 and array.is_contiguous:
        return array
    copy = plan.copy(plan.empty([array.size + -array.size % 4], array.dtype), None)
    plan.copy(copy.view(array.shape), array)
    return copy


def _log2(size: int) -> int:
    return size.bit_length() - 1
