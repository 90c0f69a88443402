"""Draws quantised weights as random bytes, with scales that suit the purpose."""

import math

import numpy as np

from lowbit.arrays import cdiv
from lowbit.conformance.draw import Draw
from lowbit.formats import FORMATS, BlockFormat, Float, Int, Table, codebooks
from lowbit.formats.declaration import ABSMAX_BLOCK_SIZES
from lowbit.formats.nodes import FLOAT_TYPES, Stored
from lowbit.formats.numpy_parts import count_of, read_part, with_part
from lowbit.tensor import QuantizedTensor, array_layout

FLOAT32 = np.dtype(np.float32)


def draw_weights(draw: Draw, shape: tuple[int, ...], scales: str, *, nested: bool = False) -> QuantizedTensor:
    """`nested` insists on nested scales in a format that can have them. Otherwise half of them do.

    `scales` is one of:

    typical      from float16 subnormals upwards, of either sign
    model        all alike in size and positive, as in a trained model, with bitsandbytes' usual options
    exact        one power of two throughout, and integers in a code table, so that sums can be exact
    non-finite   typical, but for a few NaNs and Infs
    any          any bit pattern
    """
    format = FORMATS[draw.format]
    if format.flat:
        return _absmax_weights(draw, format, shape, scales, nested)
    arrays = {
        name: draw.integers([math.prod(size) * np.dtype(dtype).itemsize], np.uint8, 0, 255).view(dtype)
        for name, (size, dtype) in array_layout(format, shape, format.block_size).items()
    }
    w = QuantizedTensor.from_arrays(arrays, format.name, shape)
    exponent = -13 if scales == "model" else draw.one_of(-20, -16, -12, -8)
    for role, number in format.factors.items():
        if isinstance(number, Stored) and not isinstance(number, Int):
            wanted = {"scale": exponent, "minimum": exponent + 3}.get(role, 0)
            w = with_part(w, role, _factors(draw, number, count_of(w, role), wanted, scales))
    if isinstance(format.values, Float) and scales != "any":
        values = read_part(w, "values")
        w = with_part(w, "values", np.where(np.isfinite(values), values, 0))
    return w


def whole_blocks(format: str, k: int) -> int:
    """`k` rounded up to a length that a row of this format can have."""
    return k if FORMATS[format].flat else k + -k % FORMATS[format].block_size


def _factors(draw: Draw, number: Stored, count: int, exponent: int, kind: str) -> np.ndarray:
    """Around 2^exponent, or as near to that as the number's range allows."""
    exponent = min(max(exponent, math.frexp(number.smallest)[1] + 3), math.frexp(number.largest)[1] - 3)
    if isinstance(number, Float) and number.width >= 16:
        return _scales(draw, count, FLOAT_TYPES[number.dtype], exponent, kind)
    entries = number.entries
    if kind == "any":
        edges = [*entries[[-1, -1, -1, -2, 2 % len(entries), 0]], *entries[~np.isfinite(entries)][:2]]
        return draw.sprinkle(entries[draw.integers([count], np.int32, 0, len(entries) - 1)], edges, (count + 1) // 2)
    kind = "typical" if kind == "non-finite" and not np.isnan(entries).any() else kind
    values = _scales(draw, count, FLOAT32, exponent, kind)
    if isinstance(number, Table):
        return np.where(np.isfinite(values), values if np.nanmin(entries) < 0 else np.abs(values), np.nan)
    return np.where(np.isfinite(values), values.clip(-number.largest, number.largest), values)


def _absmax_weights(
    draw: Draw, format: BlockFormat, shape: tuple[int, ...], scales: str, nested: bool
) -> QuantizedTensor:
    count, is_model = math.prod(shape), scales == "model"
    block_size = 64 if is_model else draw.one_of(32, 64, 64, draw.one_of(*ABSMAX_BLOCK_SIZES))
    blocks = cdiv(count, block_size)
    data = draw.integers([cdiv(count * format.values.width, 8)], np.uint8, 0, 255)
    code = format.code
    if not is_model and (draw.in_turn(True, False, False) or scales == "exact"):
        code = draw.floats(code.shape, FLOAT32, texture="integers" if scales == "exact" else "normal", scale=4)
    exponent = -6 if is_model else draw.one_of(-12, -6, 0)
    if scales == "exact" or (not nested and not is_model and draw.chance(0.5)):
        absmax = _scales(draw, blocks, FLOAT32, exponent, scales)
        return QuantizedTensor.from_codes(data, format.name, shape, absmax=absmax, block_size=block_size, code=code)
    nested_block_size = 256 if is_model else draw.one_of(32, 256)
    return QuantizedTensor.from_codes(
        data,
        format.name,
        shape,
        absmax=draw.integers([blocks], np.uint8, 0, 255),
        block_size=block_size,
        code=code,
        nested_absmax=_scales(draw, cdiv(blocks, nested_block_size), FLOAT32, exponent, scales),
        nested_code=codebooks.DYNAMIC_MAP,
        nested_block_size=nested_block_size,
        offset=_scales(draw, 1, FLOAT32, exponent + 2 * is_model, "model" if is_model else "typical"),
    )


def _scales(draw: Draw, count: int, dtype: np.dtype, exponent: int, kind: str) -> np.ndarray:
    if kind == "exact":
        return np.full(count, 2.0**exponent, dtype)
    if kind == "model":
        return ((0.5 + draw.random.random(count)) * 2.0**exponent).astype(dtype)
    if kind == "any":
        values = draw.integers([count * dtype.itemsize], np.uint8, 0, 255).view(dtype)
        return draw.sprinkle(values, [0.0, -0.0, np.inf, -np.inf, np.nan, 2.0**-24, 65504.0], (count + 4) // 8)
    values = draw.floats([count], dtype, texture="normal", scale=2.0**exponent, non_finite=kind == "non-finite")
    if kind == "non-finite" and draw.chance(0.5):
        values[-1:] = np.nan  # a kernel that clamps its indices reads the last block again
    return values
