"""Packed weights as floats."""

import functools
from dataclasses import replace

import jax
from jax import Array

from lowbit import ops
from lowbit.formats import BLOCK_FORMATS
from lowbit.ref.formats import decode
from lowbit.ref.indices import narrow, take_or_zero
from lowbit.tensor import QuantizedTensor


def formula(w: QuantizedTensor, rows: Array | None = None) -> Array:
    """Decoding is defined in float32, so this has no other dtype."""
    if rows is None:
        return decode(w)
    if w.format in BLOCK_FORMATS:
        # Rows are whole blocks, and a block of zero bytes decodes to zeros.
        data = take_or_zero(w.arrays["data"], rows)
        return decode(replace(w, shape=(*rows.shape, w.shape[1]), arrays={"data": data}))
    return take_or_zero(decode(w), rows)


@ops.dequantize.implement("ref")
def dequantize(w: QuantizedTensor, out_dtype: str, rows: Array | None) -> Array:
    return _dequantize(w, None if rows is None else narrow(rows), out_dtype)


@functools.partial(jax.jit, static_argnames="out_dtype")
def _dequantize(w: QuantizedTensor, rows: Array | None, out_dtype: str) -> Array:
    return formula(w, rows).astype(out_dtype)
