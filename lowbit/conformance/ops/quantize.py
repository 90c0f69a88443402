"""A closed-form `quantize` must choose the reference's values. One that searches must stay within a step."""

import math
from typing import Any

import numpy as np

from lowbit import ref
from lowbit.conformance.draw import FLOAT_DTYPES, Draw, narrow
from lowbit.conformance.op import Arguments, Expected, Op
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.packed import whole_blocks
from lowbit.conformance.roundings import FLOAT32_ROUNDING, SMALLEST_NORMAL
from lowbit.formats import BLOCK_FORMATS, DEFAULT_TABLE_BLOCK_SIZE, FORMATS, TABLE_BLOCK_SIZES, TABLE_FORMATS
from lowbit.ops.quantize import SEARCHED_FORMATS
from lowbit.ref.formats import factors, table_scales
from lowbit.ref.ggml_blocks import PACKINGS
from lowbit.ref.rounding import SMALLEST_HALF
from lowbit.tensor import QuantizedTensor

MATRIX, OTHER_SHAPES = (9, 1043), ((2, 3, 23), (4097,), (0, 32))
SEARCHED_SHAPE = (9, 512)  # only one, since a search takes seconds to compile
COUNT = 3
LARGEST_HALF = 65504.0
FORM = "(format number, block size, nested block size, *shape)"


def cases(draw: Draw) -> Arguments:
    dtype: Any = draw.in_turn(*FLOAT_DTYPES)
    special_blocks, nested = draw.in_turn(True, True, False), draw.in_turn(False, True, False)
    *outer, k = draw.in_turn(MATRIX, MATRIX, draw.one_of(*OTHER_SHAPES))
    shape = SEARCHED_SHAPE if draw.format in SEARCHED_FORMATS else (*outer, whole_blocks(draw.format, k))
    options: Arguments = {}
    if draw.format in TABLE_FORMATS:
        block_size = draw.one_of(32, 64, draw.one_of(*TABLE_BLOCK_SIZES))
        if nested and draw.index < COUNT:
            # A bad block spoils its second-level block, so it comes exactly when there is another to check.
            shape, block_size = MATRIX, draw.one_of(32, 64)
            special_blocks = math.prod(shape) > block_size * TABLE_FORMATS[draw.format].nested_block_size(block_size)
        options = {"block_size": block_size, "nested": nested}
        if draw.chance(0.3):  # unsorted, and with repeated entries
            entries = len(TABLE_FORMATS[draw.format].code)
            options["code"] = draw.floats([entries], np.float32, texture=draw.one_of("normal", "ties"), scale=0.5)
    else:
        block_size = BLOCK_FORMATS[draw.format].block_size
        if draw.format in SEARCHED_FORMATS and draw.chance(0.4):
            options["importance"] = np.abs(draw.floats([shape[-1]], np.float32, texture=draw.one_of("wide", "ties")))
    x = draw.floats(shape, dtype, scale=draw.one_of(1.0, 0.02, 2.0**-13))
    if special_blocks:
        x = _with_special_blocks(draw, x, block_size, nested and draw.format in TABLE_FORMATS)
    return {"x": x, "format": draw.format, **options}


def _with_special_blocks(draw: Draw, x: np.ndarray, block_size: int, nested: bool) -> np.ndarray:
    """Make some blocks zero, tiny, huge or full of ties, and put a NaN or an Inf in others."""
    values = widen(x).ravel()
    starts = draw.random.permutation(range(0, x.size, block_size)).astype(int)
    blocks = [values[start : start + block_size] for start in starts]
    for block, peak in zip(
        blocks, draw.random.permutation([0, 1e-11, 1e-30, 1e-39, *([] if nested else [1e12, 3e38])])
    ):
        block *= peak / max(np.abs(block).max(), SMALLEST_NORMAL)
    for block, peak in zip(blocks[6:], (127, -8)):  # q8_0 and q4_0 then have a scale that is a power of two
        block[:] = (draw.integers(block.shape, np.int8, -8, 7) + 0.5) * 2.0**-10
        block[0] = peak * 2.0**-10
    # With nested scales, all in the first second-level block.
    spoilt = [values[start : start + block_size] for start in np.sort(starts)] if nested else blocks[::-1]
    for block, bad in zip(spoilt[: len(blocks) // 2], draw.random.permutation([np.nan, np.inf, -np.inf])):
        block[draw.random.integers(len(block))] = bad
    with np.errstate(over="ignore"):
        return narrow(values.reshape(x.shape), x.dtype)


def observe(w: QuantizedTensor, arguments: Arguments) -> tuple[np.ndarray, ...]:
    form = _form(w.format, w.shape, w.block_size, w.nested_block_size)
    if w.format in TABLE_FORMATS:
        return form, _entries(w, arguments), evaluate(table_scales, w)
    decoded = evaluate(ref.dequantize, w)
    if w.format not in SEARCHED_FORMATS:
        return form, decoded
    x, importance = widen(arguments["x"]), widen(arguments.get("importance", np.ones(w.shape[-1])))
    finite = _blocks(np.isfinite(decoded), w.block_size)
    with np.errstate(all="ignore"):
        weights = _blocks(np.broadcast_to(importance, x.shape), w.block_size) + SMALLEST_NORMAL
        error = np.sqrt(np.average(_blocks(decoded - x, w.block_size) ** 2, axis=1, weights=weights))
        return form, finite.sum(axis=1, dtype=np.int32), np.where(finite.any(axis=1), error, 0).astype(np.float32)


def _entries(w: QuantizedTensor, arguments: Arguments) -> np.ndarray:
    """Each weight's table entry. In a block of zeros whose scale is 0, any finite entry counts as the reference's."""
    values, scales, _ = evaluate(factors, w)
    x = widen(arguments["x"])
    if values.shape != x.shape:
        return values
    in_zero_block = _per_weight(np.abs(_blocks(x, w.block_size)).max(axis=1) == 0, w.block_size, x)
    free = in_zero_block & (scales == 0) & np.isfinite(values)
    if not free.any():
        return values
    zeros = evaluate(_quantize_with_table, np.zeros(1, np.float32), arguments.get("code"), format=w.format)
    return np.where(free, evaluate(factors, zeros).values[0], values)


def expect(x: np.ndarray, format: str, **options: Any) -> list[tuple[Expected, ...]]:
    if format in TABLE_FORMATS:
        return [_expect_table(x, format, **options)]
    block_size = BLOCK_FORMATS[format].block_size
    form = Expected(_form(format, x.shape, block_size, None), np.int64, name=FORM)
    peaks = np.abs(_blocks(widen(x), block_size)).max(axis=1)
    if format in SEARCHED_FORMATS:
        return [(form, *_expect_search(peaks, format))]
    value = widen(evaluate(ref.dequantize, evaluate(ref.quantize, x, format=format)))
    bad = _per_weight(~np.isfinite(peaks), block_size, x) | ~np.isfinite(value)
    return [(form, Expected(value, np.float32, non_finite=bad, name="decoded"))]


def _expect_table(
    x: np.ndarray,
    format: str,
    block_size: int = DEFAULT_TABLE_BLOCK_SIZE,
    nested: bool = False,
    code: np.ndarray | None = None,
) -> tuple[Expected, ...]:
    w = evaluate(_quantize_with_table, x, code, format=format, block_size=block_size, nested=nested)
    magnitudes = np.abs(widen(x))
    absmax = _blocks(magnitudes, block_size).max(axis=1)
    per_weight = _per_weight(absmax, block_size, x)
    # Whether a subnormal is flushed shows only beside a scale that is hardly larger.
    flushable = (magnitudes > 0) & (magnitudes < SMALLEST_NORMAL) & (per_weight < 2.0**-100)
    values = widen(evaluate(factors, w).values)

    bad, bound = ~np.isfinite(absmax), np.zeros(len(absmax))
    if w.nested_block_size:
        group = w.nested_block_size
        # The mean may be summed in any order. Moving it moves the second level's centre, scale and entries.
        mean_error = (len(absmax) + 2) * (FLOAT32_ROUNDING * widen(w.arrays["offset"]) + SMALLEST_NORMAL)
        roundings = 8 * FLOAT32_ROUNDING * (_blocks(absmax, group).max(axis=1).repeat(group)[: len(absmax)])
        bound = np.abs(widen(evaluate(table_scales, w)) - absmax) + 8 * mean_error + roundings
        bad = _blocks(bad, group).any(axis=1).repeat(group)[: len(absmax)]
    return (
        Expected(_form(format, x.shape, block_size, w.nested_block_size), np.int64, name=FORM),
        Expected(values, np.float32, unspecified=flushable | ~np.isfinite(per_weight), name="table entry"),
        Expected(absmax, np.float32, bound, non_finite=bad, name="scale"),
    )


def _expect_search(peaks: np.ndarray, format: str) -> tuple[Expected, Expected]:
    """A search starts from the fit that just covers a block, and only improves on it."""
    packing, block_size = PACKINGS[format], BLOCK_FORMATS[format].block_size
    levels, integers = packing.levels, packing.sub_scales or packing.sub_scales_and_minima
    step = np.diff(levels).max() / np.abs(levels).max()
    integer_rounding = 1.5 / integers.highest if integers else 0
    subnormal_rounding = SMALLEST_HALF * (np.abs(levels).max() + 1)
    bound = np.where(np.isfinite(peaks) & (peaks > 0), peaks * (step + integer_rounding) + subnormal_rounding, 0)
    # A huge block is either close or wholly non-finite, according to whether its scale overflows.
    may_overflow = np.isfinite(peaks) & (peaks > LARGEST_HALF)
    return (
        Expected(np.isfinite(peaks) * block_size, np.int32, unspecified=may_overflow, name="finite weights of block"),
        Expected(np.zeros(len(peaks)), np.float32, bound, name="RMS error of block"),
    )


def _quantize_with_table(x: Any, code: Any, **options: Any) -> QuantizedTensor:
    return ref.quantize(x, code=code, **options)


def _form(format: str, shape: tuple[int, ...], block_size: int, nested_block_size: int | None) -> np.ndarray:
    return np.array([list(FORMATS).index(format), block_size, nested_block_size or 0, *shape], np.int64)


def _blocks(array: np.ndarray, size: int) -> np.ndarray:
    """One block to a row, with the last filled up with zeros."""
    return np.pad(array.ravel(), (0, -array.size % size)).reshape(math.ceil(array.size / size), size)


def _per_weight(per_block: np.ndarray, size: int, x: np.ndarray) -> np.ndarray:
    return np.repeat(per_block, size)[: x.size].reshape(x.shape)


AXES = {"x": "outer n k", "importance": "k"}
QUANTIZE = Op("quantize", cases, expect, count=COUNT, formats=tuple(FORMATS), axes=AXES, observe=observe)
