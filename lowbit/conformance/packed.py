"""Draws quantised weights as random bytes, with scales that suit the purpose."""

import math

import numpy as np

from lowbit import code_tables
from lowbit.arrays import cdiv
from lowbit.conformance.draw import Draw
from lowbit.formats import FORMATS, TABLE_BLOCK_SIZES, BlockFormat, TableFormat
from lowbit.tensor import QuantizedTensor


def draw_weights(draw: Draw, shape: tuple[int, ...], scales: str, *, nested: bool = False) -> QuantizedTensor:
    """`nested` insists on nested scales in a format that can have them. Otherwise half of them do."""
    format = FORMATS[draw.format]
    if isinstance(format, BlockFormat):
        return _block_weights(draw, format, shape, scales)
    return _table_weights(draw, format, shape, scales, nested)


def whole_blocks(format: str, k: int) -> int:
    """`k` rounded up to a length that a row of this format can have."""
    found = FORMATS[format]
    return k + -k % found.block_size if isinstance(found, BlockFormat) else k


def _block_weights(draw: Draw, format: BlockFormat, shape: tuple[int, ...], scales: str) -> QuantizedTensor:
    """`scales` is one of:

    typical      as in a trained model, from float16 subnormals upwards, of either sign
    exact        one power of two throughout, and integers in a code table, so that sums can be exact
    non-finite   typical, but for a few NaNs and Infs
    any          any bit pattern
    """
    count = math.prod(shape) // format.block_size
    data = draw.integers([count * format.block_bytes], np.uint8, 0, 255)
    blocks = data.view(format.layout)
    fields = format.layout.names or ()
    exponent = draw.one_of(-20, -16, -12, -8)
    for name in [name for name in ("d", "m") if name in fields]:
        blocks[name][:, 0] = _scales(draw, count, np.dtype(np.float16), exponent + 3 * (name == "m"), scales)
    if "e" in fields and scales == "any":
        blocks["e"][:, 0] = draw.sprinkle(blocks["e"][:, 0], [255, 255, 255, 254, 2, 0], (count + 1) // 2)
    elif "e" in fields:
        spread = 0 if scales == "exact" else 2
        blocks["e"][:, 0] = draw.integers([count], np.uint8, 132 + exponent - spread, 132 + exponent + spread)
    return QuantizedTensor.from_ggml(data, format.name, shape)


def _table_weights(
    draw: Draw, format: TableFormat, shape: tuple[int, ...], scales: str, nested: bool
) -> QuantizedTensor:
    count, float32 = math.prod(shape), np.dtype(np.float32)
    block_size = draw.one_of(32, 64, 64, draw.one_of(*TABLE_BLOCK_SIZES))
    blocks = cdiv(count, block_size)
    data = draw.integers([cdiv(count * format.bits, 8)], np.uint8, 0, 255)
    code = format.code
    if draw.in_turn(True, False, False) or scales == "exact":
        code = draw.floats(code.shape, float32, texture="integers" if scales == "exact" else "normal", scale=4)
    exponent = draw.one_of(-12, -6, 0)
    if scales == "exact" or (not nested and draw.chance(0.5)):
        absmax = _scales(draw, blocks, float32, exponent, scales)
        return QuantizedTensor.from_codes(data, format.name, shape, absmax=absmax, block_size=block_size, code=code)
    nested_block_size = draw.one_of(32, 256)
    return QuantizedTensor.from_codes(
        data,
        format.name,
        shape,
        absmax=draw.integers([blocks], np.uint8, 0, 255),
        block_size=block_size,
        code=code,
        nested_absmax=_scales(draw, cdiv(blocks, nested_block_size), float32, exponent, scales),
        nested_code=code_tables.DYNAMIC_MAP,
        nested_block_size=nested_block_size,
        offset=_scales(draw, 1, float32, exponent, "typical"),
    )


def _scales(draw: Draw, count: int, dtype: np.dtype, exponent: int, kind: str) -> np.ndarray:
    if kind == "exact":
        return np.full(count, 2.0**exponent, dtype)
    if kind == "any":
        values = draw.integers([count * dtype.itemsize], np.uint8, 0, 255).view(dtype)
        return draw.sprinkle(values, [0.0, -0.0, np.inf, -np.inf, np.nan, 2.0**-24, 65504.0], (count + 4) // 8)
    values = draw.floats([count], dtype, texture="normal", scale=2.0**exponent, non_finite=kind == "non-finite")
    if kind == "non-finite" and draw.chance(0.5):
        values[-1:] = np.nan  # a kernel that clamps its indices reads the last block again
    return values
