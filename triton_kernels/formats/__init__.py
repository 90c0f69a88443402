"""Hands a QuantizedTensor to a kernel: its arrays as one argument, and its decoder as one constant."""

import functools
from typing import Any

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.direct import Weights
from lowbit.triton_kernels.formats.interpret import Decoder
from lowbit.triton_kernels.formats.sides import AbsmaxSide, ArraySide
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

_decoder = functools.cache(Decoder)


def decoder(format: str, k: int, tile: int, loads: str = "plain", flattened: bool = False) -> Decoder:
    """For a kernel that covers rows of `k` weights in steps of `tile`, a multiple of SPAN."""
    return _decoder(format, k % tile != 0, k % 16 != 0, loads, flattened)


def staged_decoder(w: QuantizedTensor, tile: int) -> Decoder:
    return decoder(w.format, w.shape[-1], tile, "ragged" if w.arrays["data"].nbytes % 16 else "staged")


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
