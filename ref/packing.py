"""Between a packed tensor and its integers and scales, so that your own rounding method can write real formats."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lowbit.arrays import FLOATS, cdiv, describe, dtype_name, is_array
from lowbit.formats import BLOCK_FORMATS, BlockFormat, TableFormat
from lowbit.ops.checks import INTEGERS, check_weights
from lowbit.ops.quantize import format_options
from lowbit.ref.formats import block_parts, table_codes, table_scales
from lowbit.ref.from_torch import accepts_torch
from lowbit.ref.ggml_blocks import PACKINGS, Unpacked, read_blocks, write_blocks
from lowbit.ref.quantize_tables import write_tables
from lowbit.tensor import QuantizedTensor


def unpack(w: QuantizedTensor) -> Unpacked:
    """The integers and scales of `w`. Nested scales come back as plain floats."""
    check_weights("unpack", w)
    return _unpack(w)


@accepts_torch
def pack(
    parts: Unpacked, format: str, *, block_size: int | None = None, nested: bool = False, code: Array | None = None
) -> QuantizedTensor:
    """The inverse of `unpack`, with the options of `quantize`. A GGML format rounds `scale` and `minimum` to float16.

    An integer outside its range, or an `mxfp4` scale that is not a power of two, raises ValueError. Under `jax.jit`
    values cannot be checked, and the caller must clip them.
    """
    if not isinstance(parts, Unpacked):
        raise TypeError(f"pack: parts is {describe(parts)}, but must be an Unpacked.")
    _check_dtypes(parts)
    found, block_size = format_options("pack", "codes", parts.codes, format, block_size, nested, code)
    _check_shapes(parts, found, block_size)
    _check_values(parts, found)
    return _pack(parts, code, found, block_size, bool(nested))


@jax.jit
def _unpack(w: QuantizedTensor) -> Unpacked:
    if w.format not in BLOCK_FORMATS:
        return Unpacked(table_codes(w), table_scales(w))
    blocks_per_row = w.shape[-1] // w.block_size
    return jax.tree.map(lambda part: part.reshape(*w.shape[:-1], blocks_per_row * part.shape[1]), block_parts(w))


@functools.partial(jax.jit, static_argnames=("format", "block_size", "nested"))
def _pack(
    parts: Unpacked, code: Array | None, format: BlockFormat | TableFormat, block_size: int, nested: bool
) -> QuantizedTensor:
    parts = jax.tree.map(lambda part: part.astype("int32" if part.dtype.name in INTEGERS else "float32"), parts)
    if isinstance(format, TableFormat):
        return write_tables(parts, format, jnp.asarray(format.code) if code is None else code, block_size, nested)
    blocks = jax.tree.map(lambda part, like: part.reshape(-1, like.size), parts, _one_block(format))
    return QuantizedTensor.from_ggml(write_blocks(blocks, format), format.name, parts.codes.shape)


@functools.cache
def _one_block(format: BlockFormat) -> Unpacked:
    """The parts that a block has, and their shapes."""
    block = jax.ShapeDtypeStruct((1, format.block_bytes), jnp.uint8)
    return jax.eval_shape(functools.partial(read_blocks, format=format), block)


def _check_dtypes(parts: Unpacked) -> None:
    for name, part in parts._asdict().items():
        kind, dtypes = ("floats", (*FLOATS, "float64")) if name in ("scale", "minimum") else ("integers", INTEGERS)
        if (part is not None or name == "codes") and not (is_array(part) and dtype_name(part.dtype) in dtypes):
            raise TypeError(f"pack: {name} is {describe(part)}, but must be an array of {kind}.")


def _check_shapes(parts: Unpacked, format: BlockFormat | TableFormat, block_size: int) -> None:
    shape = parts.codes.shape
    if isinstance(format, TableFormat):
        shapes = [shape, (cdiv(math.prod(shape), block_size),), None, None, None]
    else:
        blocks = shape[-1] // block_size
        shapes = [None if like is None else (*shape[:-1], blocks * like.size) for like in _one_block(format)]
    for name, part, expected in zip(parts._fields, parts, shapes):
        if (None if part is None else part.shape) != expected:
            raise ValueError(
                f"pack: {name} is {describe(part)}, but for {format.name} codes of shape "
                f"{list(shape)} it must be {None if expected is None else list(expected)}."
            )


def _check_values(parts: Unpacked, format: BlockFormat | TableFormat) -> None:
    if isinstance(format, TableFormat):
        ranges = {"codes": (0, 2**format.bits - 1)}
    else:
        codes, sub_scales, pairs, _ = PACKINGS[format.name]
        storage = {"codes": codes, "sub_scales": sub_scales or pairs, "sub_minima": pairs}
        ranges = {name: (field.lowest, field.highest) for name, field in storage.items() if field}
    known = {name: part for name, part in parts._asdict().items() if not isinstance(part, jax.core.Tracer)}
    for name, (lowest, highest) in ranges.items():
        values = np.asarray(known.get(name, ()))
        if values.size and not lowest <= int(values.min()) <= int(values.max()) <= highest:
            raise ValueError(
                f"pack: {name} runs from {values.min()} to {values.max()}, "
                f"but in {format.name} it must lie in {lowest}..{highest}."
            )
    if format.name == "mxfp4" and "scale" in known:
        scales, allowed = np.asarray(parts.scale, np.float32), np.ldexp(1.0, np.arange(-128, 128))
        if (wrong := scales[~np.isin(scales, allowed)]).size:
            raise ValueError(f"pack: scale holds {wrong[0]}, but in mxfp4 it must be a power of two, 2^-128 to 2^127.")
