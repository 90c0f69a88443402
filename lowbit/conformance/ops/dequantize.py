"""`dequantize` is exact. It is held to the format's oracle, and without one to the reference's factors."""

import math

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.packed import draw_weights, whole_blocks
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import SMALLEST_NORMAL
from lowbit.formats import FORMATS, BlockFormat
from lowbit.formats.groups import spread
from lowbit.formats.nodes import Stored
from lowbit.formats.numpy_parts import read_part
from lowbit.ref.formats import factors
from lowbit.tensor import QuantizedTensor

MATRICES = ((3, 23), (5, 96), (7, 1040), (2, 4352), (300, 32))
OTHER_SHAPES = ((69,), (2, 3, 64), (4097,))
EMPTY_SHAPES = ((0, 32), (2, 0))
FIRST_CASES = 3  # every format gets these


def cases(draw: Draw) -> Arguments:
    form = draw.in_turn("matrix", "rows", "other")
    out_dtype = draw.in_turn(*FLOAT_DTYPES)
    scales = draw.in_turn("any", "any", draw.one_of("typical", "range"))
    # How a nested scale is rounded shows only in float32, in a few of many typical scales. Chance would seldom do.
    nested = draw.index < FIRST_CASES and FORMATS[draw.format].flat and out_dtype == np.float32
    shapes = OTHER_SHAPES if form == "other" else MATRICES
    empty = draw.seldom(16)
    *outer, k = draw.one_of(*(shape for shape in shapes if not nested or math.prod(shape) > 4096))
    if empty and form != "rows":
        *outer, k = draw.one_of(*EMPTY_SHAPES)
    *outer, k = draw.sizes((*outer, k), (16, 256), (64, 1024))
    w = draw_weights(draw, (*outer, whole_blocks(draw.format, k)), "typical" if nested else scales, nested=nested)
    arguments = {"w": w, "out_dtype": out_dtype}
    if form == "rows":
        arguments["rows"] = draw.indices((0,) if empty else draw.one_of((10,), (2, 5), (10,), (2, 5), ()), outer[0])
    return arguments


def expect(w: QuantizedTensor, out_dtype: np.dtype, rows: np.ndarray | None = None) -> list[tuple[Expected]]:
    format = w.declaration
    with np.errstate(all="ignore"):
        value = widen(weights_from(*evaluate(factors, w)) if format.oracle is None else format.oracle(w))
        if value.shape != w.shape:
            raise ValueError(f"the oracle of {w.format} gave shape {list(value.shape)} for {w}.")
        unspecified = subnormal_scales(w)
    if rows is not None:
        rows = rows.astype(np.int64)
        inside = (rows >= 0) & (rows < w.shape[0])
        # One more row, of zeros, stands for every index out of range.
        chosen = np.where(inside, rows, w.shape[0])
        value, unspecified = (np.pad(array, [(0, 1), (0, 0)])[chosen] for array in (value, unspecified))
    bound: np.ndarray | float = 0.0
    if _reaches_subnormals(format):
        # A backend may flush a subnormal product on the way.
        value = np.where(_is_subnormal(value), 0, value)
        bound = np.where(np.abs(value) <= (0 if format.minimum is None else 2.0**-100), SMALLEST_NORMAL, 0)
    return [(Expected(value, out_dtype, bound, unspecified=unspecified),)]


def weights_from(values: np.ndarray, scales: np.ndarray, minima: np.ndarray) -> np.ndarray:
    """The reference's float32 roundings, but in NumPy, since XLA would flush a subnormal weight."""
    return np.subtract(np.multiply(scales, values, dtype=np.float32), minima, dtype=np.float32)


def subnormal_scales(w: QuantizedTensor) -> np.ndarray:
    """The weights whose stored factor, or product of two, is a float32 subnormal, which a backend may flush."""
    format, found = w.declaration, np.zeros(w.shape, bool)
    if format.flat:
        tiny = _is_subnormal(widen(w.arrays["nested_absmax" if w.nested_block_size else "absmax"]))
        return tiny[np.arange(found.size) // (w.block_size * (w.nested_block_size or 1))].reshape(w.shape)
    for kind in ("scale", "minimum"):
        product = np.ones(())
        for role, number in format.factors.items():
            if role.endswith(kind) and isinstance(number, Stored):
                factor = spread(widen(read_part(w, role)), format.extent(number), w.shape)
                product = product * factor
                found |= _is_subnormal(factor) | _is_subnormal(product)
    if format.reordered:
        return np.take_along_axis(found, np.broadcast_to(w.arrays["order"].argsort(), w.shape), axis=-1)
    return found


def _is_subnormal(x: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < SMALLEST_NORMAL)


def _reaches_subnormals(format: BlockFormat) -> bool:
    parts = (format.scale, format.sub_scale, format.values)
    return math.prod(part.smallest for part in parts if part is not None) < SMALLEST_NORMAL or format.flat


def plain(given: Plain) -> Arguments:
    n, _ = given.shape
    lookup = {"rows": given.draw.integers([given.rows], np.int32, 0, n - 1)} if given.options else {}
    return {"w": given.weights(*given.shape), "out_dtype": given.dtype, **lookup}


AXES = {"w": "outer n k", "rows": "a b"}
register_cases(ops.dequantize, cases, expect, count=6, formats=FORMATS, axes=AXES, plain=plain, tiled={"w": 0})
