"""`dequantize` is exact."""

import math

import numpy as np

from lowbit import ref
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Arguments, Expected, Op
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.packed import draw_weights, whole_blocks
from lowbit.conformance.roundings import SMALLEST_NORMAL
from lowbit.formats import BLOCK_FORMATS, FORMATS, TABLE_FORMATS
from lowbit.tensor import QuantizedTensor

MATRICES = ((3, 23), (5, 96), (7, 1040), (2, 4352))
OTHER_SHAPES = ((69,), (2, 3, 64), (4097,), (0, 32), (2, 0))
COUNT = 3


def cases(draw: Draw) -> Arguments:
    form = draw.in_turn("matrix", "rows", "other")
    out_dtype = draw.in_turn(*FLOAT_DTYPES)
    scales = draw.in_turn("any", "any", "typical")
    # How a nested scale is rounded shows only in float32, in a few of many typical scales. Chance would seldom do.
    nested = draw.index < COUNT and draw.format in TABLE_FORMATS and out_dtype == np.float32
    shapes = OTHER_SHAPES if form == "other" else MATRICES
    *outer, k = draw.one_of(*(shape for shape in shapes if not nested or math.prod(shape) > 4096))
    w = draw_weights(draw, (*outer, whole_blocks(draw.format, k)), "typical" if nested else scales, nested=nested)
    arguments = {"w": w, "out_dtype": out_dtype}
    if form == "rows":
        dtype, far = draw.one_of((np.int32, -(2**31)), (np.int64, 2**32 + 1), (np.int64, -(2**32)))
        shape, n = draw.one_of((8,), (2, 4), (8,), ()), outer[0]
        arguments["rows"] = draw.integers(shape, dtype, 0, n - 1, edges=(-1, n, n - 1, far))
    return arguments


def expect(w: QuantizedTensor, out_dtype: np.dtype, rows: np.ndarray | None = None) -> list[tuple[Expected]]:
    value, unspecified = widen(evaluate(ref.dequantize, w)), subnormal_scales(w)
    if rows is not None:
        inside = (rows >= 0) & (rows < w.shape[0])
        # One more row, of zeros, stands for every index out of range.
        chosen = np.where(inside, rows, w.shape[0])
        value, unspecified = (np.pad(array, [(0, 1), (0, 0)])[chosen] for array in (value, unspecified))
    # The reference flushes a subnormal product, and a kernel need not.
    bound = np.where(value == 0, SMALLEST_NORMAL, 0) if w.format in TABLE_FORMATS else 0.0
    return [(Expected(value, out_dtype, bound, unspecified=unspecified),)]


def subnormal_scales(w: QuantizedTensor) -> np.ndarray:
    """The weights whose stored scale is a float32 subnormal, which a backend may flush."""
    if w.format == "mxfp4":
        tiny, span = w.arrays["data"].reshape(-1, BLOCK_FORMATS["mxfp4"].block_bytes)[:, 0] < 2, w.block_size
    elif w.format in TABLE_FORMATS:
        scales = np.abs(widen(w.arrays["nested_absmax" if w.nested_block_size else "absmax"]))
        tiny, span = (scales > 0) & (scales < SMALLEST_NORMAL), w.block_size * (w.nested_block_size or 1)
    else:
        return np.zeros(w.shape, bool)
    return tiny[np.arange(np.prod(w.shape, dtype=int)) // span].reshape(w.shape)


DEQUANTIZE = Op(
    "dequantize", cases, expect, count=COUNT, formats=tuple(FORMATS), axes={"w": "outer n k", "rows": "a b"}
)
