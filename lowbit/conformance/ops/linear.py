"""`linear` and `expert_linear`, judged once for each permitted rounding of the weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.ops.dequantize import weights_from
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.packed import draw_weights, typical_product, whole_blocks
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import FLOAT32_ROUNDING, FP8_SUM_ERROR, SMALLEST_NORMAL, TF32X3_ERROR
from lowbit.formats import FORMATS
from lowbit.ops.linear import FP8_SUM_LENGTH
from lowbit.ref.formats import factors
from lowbit.ref.linear import formula, round_to_fp8
from lowbit.tensor import QuantizedTensor

FLOAT32, SIXTEEN_BITS = FLOAT_DTYPES[:1], FLOAT_DTYPES[1:]

# Each line is a regime in which kernels differ: the dtypes of x, its leading axes, and (n, k) before k is rounded up.
REGIMES: tuple[tuple[tuple[np.dtype, ...], list[Any], list[tuple[int, int]]], ...] = (
    (FLOAT_DTYPES, [(1,), (), (1, 1)], [(1, 32), (4, 4352), (33, 96), (7, 23), (5, 1040), (64, 256)]),
    (SIXTEEN_BITS, [(2,), (3,), (2, 2)], [(33, 96), (15, 2304), (64, 512), (17, 1040), (7, 23)]),
    (SIXTEEN_BITS, [(5,), (2, 4), (9,), (15,), (16,)], [(63, 256), (65, 1056), (4, 2304), (7, 23), (128, 256)]),
    (SIXTEEN_BITS, [(17,), (4, 8), (33,), (63,), (64,)], [(128, 512), (129, 96), (4, 4352), (5, 1040)]),
    (FLOAT32, [(2,), (3,), (5,), (9,)], [(4, 4352), (9, 96), (7, 23), (16, 256)]),
    (FLOAT_DTYPES, [(65,), (129,), (2, 70), (128,)], [(33, 96), (4, 2304), (7, 23), (64, 256)]),
    (SIXTEEN_BITS, [(192,), (257,), (3, 100), (512,)], [(130, 96), (4, 2304), (144, 256), (16, 1040)]),
)
EMPTY = (
    (FLOAT_DTYPES, [(0,), (2, 0)], [(4, 32)]),
    (FLOAT_DTYPES, [(1,), (3,), (70,)], [(0, 32)]),
    (FLOAT_DTYPES, [(1,), (3,), (70,)], [(4, 0)]),
)
ROUND_MATRICES = ((128, 256), (64, 512), (256, 1024))
KINDS = ("exact", "finite", "non-finite", "range")

# (tokens, top_k) and (n_experts, n, k)
EXPERT_REGIMES = (
    ([(1, 4), (2, 2), (1, 1), (3, 3), (1, 10)], [(4, 5, 96), (3, 4, 2304), (8, 7, 23)]),
    ([(9, 4), (170, 2), (33, 1), (400, 2)], [(4, 5, 96), (2, 65, 512), (3, 7, 23), (3, 64, 256)]),
)
MANY_EXPERTS = [(1, 10), (9, 4)], [(600, 2, 32)]  # more than a byte can number

# A sum of k products in float32. Tensor cores truncate, which errs by two roundings, once for every 16 products.
FIXED_ROUNDINGS, PRODUCTS_PER_ROUNDING = 16, 8
# Kernels make floats of integer codes by setting exponent bits, which gives 128 + q, or 1024 + q in float16.
CODE_BIAS = {"float32": 128, "bfloat16": 128, "float16": 1024}
# Sums of multiples of some unit are exact up to this many units, on tensor cores too.
EXACT_RANGE = 2.0**22
LARGEST_SPECIFIED_SUM = 2.0**120


def cases(draw: Draw) -> Arguments:
    return _sometimes_in_fp8(draw, _operands)


def expert_cases(draw: Draw) -> Arguments:
    return _sometimes_in_fp8(draw, _expert_operands)


def _sometimes_in_fp8(draw: Draw, drawn: Callable[[Draw], Arguments]) -> Arguments:
    in_fp8, arguments = draw.seldom(7), drawn(draw)
    if not in_fp8:
        return arguments
    # The bound grows with the terms that are not zero. With few, it shows how each operand was rounded.
    x, k = arguments["x"], arguments["x"].shape[-1]
    is_dense = draw.random.random((*x.shape[:-1], 1)) < 0.3
    kept = is_dense | (draw.random.random(x.shape) * k < 3) | ~np.isfinite(widen(x))
    if k and draw.chance(0.5):
        arguments.pop("bias", None)  # only then may the vendor's matmul run
    return arguments | {"x": np.where(kept, x, x.dtype.type(0)), "activations": "fp8"}


def _operands(draw: Draw) -> Arguments:
    regime = draw.in_turn(*REGIMES)
    empty = [each for each in EMPTY if draw.seldom(40)]
    kind, bias_type = draw.in_turn(*KINDS), draw.in_turn(None, None, "that of x", "another", "another")
    dtypes, batches, matrices = empty[0] if empty else regime
    if FORMATS[draw.format].flat and not empty:
        # Only these formats can end a row in mid-block, and a read past that end shows only through a NaN.
        matrices = [*matrices, *[(7, 23)] * (4 if kind == "non-finite" else 1)]
    (n, k), dtype = draw.one_of(*matrices), draw.one_of(*dtypes)
    batch, (n, k) = draw.sizes(draw.one_of(*batches), (1,), (16,), (64,), (128,)), draw.sizes((n, k), *ROUND_MATRICES)
    x, w = draw_operands(draw, batch, (n, whole_blocks(draw.format, k)), dtype, kind)
    if bias_type is None and k:
        return {"x": x, "w": w}
    if bias_type == "another":
        # Mostly float32, which has bits that x's type lacks.
        dtype = draw.one_of(*(other for other in (*FLOAT32 * 3, *SIXTEEN_BITS) if other != dtype))
    # A bias shows its own rounding, and that of the sum before it, only when the two are of one size.
    scale: Any = typical_product(x, w)
    texture = draw.one_of("normal", "normal", None)
    if kind == "exact" and dtype == x.dtype:
        texture, scale = "integers", 2**-4
    elif kind == "range":
        texture, scale = "normal", draw.magnitudes([n], dtype, 90)
    bias = draw.floats([n], dtype, texture=texture, scale=scale, non_finite=kind == "non-finite" and n > 8)
    return {"x": x, "w": w, "bias": bias}


def _expert_operands(draw: Draw) -> Arguments:
    routings, stacks = draw.in_turn(*EXPERT_REGIMES * 2, MANY_EXPERTS)
    kind, empty_axis = draw.in_turn(*KINDS), draw.one_of(0, 0, 1, 3, 4) if draw.seldom(16) else None
    sizes = [*draw.one_of(*routings), *draw.sizes(draw.one_of(*stacks), (4, 128, 256))]
    tokens, top_k, n_experts, n, k = (0 if axis == empty_axis else size for axis, size in enumerate(sizes))
    batch = draw.one_of((tokens,), (tokens, top_k))
    x, w = draw_operands(draw, batch, (n_experts, n, whole_blocks(draw.format, k)), draw.float_dtype(), kind)
    highest = 0 if draw.chance(0.8 if tokens > 64 else 0.2) else n_experts - 1  # one expert may fill several tiles
    return {"x": x, "w": w, "experts": draw.indices((tokens, top_k), n_experts, highest)}


def draw_operands(
    draw: Draw, batch: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype, kind: str
) -> tuple[np.ndarray, QuantizedTensor]:
    k, rows = shape[-1], math.prod(batch)
    if kind == "exact":
        # About 48 signs to a row, the last column among them, so that every sum is exact.
        chosen = (draw.random.random((*batch, k)) * k < 48) | (np.arange(k) == k - 1)
        x = (chosen * draw.random.choice([-1, 1], chosen.shape)).astype(dtype)
        return x, draw_weights(draw, shape, "exact")
    if kind == "range":
        sizes = draw.magnitudes((*batch, 1), dtype, 90) * draw.one_of(1, -1)
        x = draw.floats((*batch, k), dtype, texture=draw.one_of("normal", "positive"), scale=sizes)
        return x, draw_weights(draw, shape, "range")
    # A spoilt row hides all else in it, so a lone row of x is mostly left clean.
    spoil_x = kind == "non-finite" and draw.chance(0.25 if rows <= 3 else 1 if k % 32 else 0.7)
    spoil_w = kind == "non-finite" and (not spoil_x or draw.chance(0.3))
    x = draw.floats((*batch, k), dtype, scale=draw.one_of(1, 1, 2**-10, 2**12), non_finite=spoil_x)
    if spoil_x and rows > 2:  # a kernel that reads past the end of the row before would meet this
        x.reshape(rows, k)[-1, :1] = np.nan
    # Zeros must not hide a NaN or an Inf in the other operand, as they do in a kernel that skips them.
    if spoil_w and (rows > 1 or draw.chance(0.3)):
        x.reshape(rows, k)[rows // 2 :][:1] = 0
    return x, draw_weights(draw, shape, "non-finite" if spoil_w else "zeros" if spoil_x else "typical")


def expect(
    x: np.ndarray, w: QuantizedTensor, bias: np.ndarray | None = None, activations: str | None = None
) -> list[tuple[Expected]]:
    return [(expected,) for expected in permitted_results(x, w, bias, activations)]


def expect_experts(
    x: np.ndarray, w: QuantizedTensor, experts: np.ndarray, activations: str | None = None
) -> list[tuple[Expected]]:
    """Every slot's input goes through all the experts as one matrix, and the slot takes its own part of the result."""
    n_experts, n, k = w.shape
    present = ((experts >= 0) & (experts < n_experts))[..., None]
    columns = np.where(present, experts[..., None], 0).astype(np.int64) * n + np.arange(n)
    slots = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*experts.shape, k))

    def own(part: np.ndarray) -> np.ndarray:
        return np.where(present, np.take_along_axis(part, columns, axis=2), part.dtype.type(0))

    parts = ("value", "bound", "non_finite", "unspecified")
    return [
        (replace(expected, **{name: own(getattr(expected, name)) for name in parts}),)  # type: ignore[arg-type]
        for expected in permitted_results(slots, w, None, activations)
    ]


def permitted_results(
    x: np.ndarray, w: QuantizedTensor, bias: np.ndarray | None, activations: str | None = None
) -> list[Expected]:
    """The result with exact weights and, for 16-bit activations, with each rounding of them that is allowed."""
    dtype, (n, k) = x.dtype, (math.prod(w.shape[:-1]), w.shape[-1])
    values, scales, minima = (widen(part).reshape(n, k) for part in evaluate(factors, w))
    decoded = widen(weights_from(values, scales, minima))
    x, bias = widen(x), np.zeros(n) if bias is None else widen(bias)

    def rounded(array: np.ndarray) -> np.ndarray:
        return widen(array.astype(dtype))

    spoilt_rows = ~np.isfinite(x).all(axis=-1, keepdims=True)
    non_finite = spoilt_rows | ~np.isfinite(values + scales + minima).all(axis=-1) | ~np.isfinite(bias)
    too_large = ~np.isfinite(rounded(decoded)).all(axis=-1)
    x, bias, values, scales, minima, decoded = map(_finite, (x, bias, values, scales, minima, decoded))
    unspecified = (too_large | (np.abs(x) @ np.abs(decoded).T >= LARGEST_SPECIFIED_SUM)) & ~non_finite

    if activations == "fp8":
        x, decoded = (widen(evaluate(round_to_fp8, rows.astype(np.float32))) for rows in (x, decoded))
        # A number at the very top of float32's range may round up to Inf.
        overflows = ~np.isfinite(x).all(axis=-1, keepdims=True) | ~np.isfinite(decoded).all(axis=-1)
        x, decoded, unspecified = _finite(x), _finite(decoded), unspecified | (overflows & ~non_finite)
        sizes, terms = np.abs(x) @ np.abs(decoded).T, np.count_nonzero(x, axis=-1, keepdims=True)
        sum_error = FP8_SUM_ERROR * np.minimum(terms, FP8_SUM_LENGTH) * sizes
        # Each product may be flushed, and so may each operand.
        flushing = SMALLEST_NORMAL * (1 + terms + np.abs(x).sum(axis=-1, keepdims=True) + np.abs(decoded).sum(axis=-1))
        bound = sum_error + flushing + _sum_rounding(k) * (sizes + np.abs(bias))
        return [Expected(evaluate(formula, x, decoded, bias), dtype, bound, non_finite, unspecified)]

    def result(weights: np.ndarray, terms: list[np.ndarray], code_bias: int = 0) -> Expected:
        # TF32 holds a 16-bit x whole, and then drops too little to need a term.
        product_error = TF32X3_ERROR * (np.abs(x) @ np.abs(weights).T) if dtype == np.float32 else 0.0
        bound = _bound(x, bias, terms, code_bias, scales, product_error)
        return Expected(evaluate(formula, x, weights, bias), dtype, bound, non_finite, unspecified)

    has_table = w.declaration.has_own_code or bool((w.declaration.code % 1).any())  # of values that are not integers
    permitted = [result(decoded, [scales * values, minima], 0 if has_table else CODE_BIAS[dtype.name])]
    if dtype != np.float32:
        options = [rounded(decoded), scales * rounded(values) - minima] if has_table else [rounded(decoded)]
        permitted += [result(weights, [weights]) for weights in map(_finite, options)]
    return permitted


def _bound(
    x: np.ndarray,
    bias: np.ndarray,
    terms: list[np.ndarray],
    code_bias: int,
    scales: np.ndarray,
    product_error: np.ndarray | float,
) -> np.ndarray:
    """Each weight is the sum of its `terms`. A kernel may sum those apart, so errors are relative to their sizes."""
    k, term_sizes = x.shape[-1], np.abs(terms).sum(axis=0)
    summed = np.abs(x) @ term_sizes.T + np.abs(bias)
    # The code bias cancels at the end of each sub-block, so its error does not grow with the length of the sum.
    biased = np.abs(x) @ np.abs(code_bias * scales).T
    rounding = _sum_rounding(k) * summed + FLOAT32_ROUNDING * FIXED_ROUNDINGS * biased
    flushing = SMALLEST_NORMAL * (1 + (1 + term_sizes + np.abs(scales)).sum(axis=-1))

    weight_unit = _unit(np.hstack([*terms, scales] if code_bias else terms))
    unit = np.minimum(_unit(x)[..., None] * weight_unit, _unit(bias[:, None]))
    exact = (summed + biased <= EXACT_RANGE * unit) & (np.minimum(unit, _unit(x)[..., None]) > 2.0**-100)
    return np.where(exact, 0, rounding + flushing + product_error)


def _sum_rounding(k: int) -> float:
    return FLOAT32_ROUNDING * (FIXED_ROUNDINGS + k / PRODUCTS_PER_ROUNDING)


def _unit(array: np.ndarray) -> np.ndarray:
    """The largest power of two that divides every element along the last axis."""
    fraction, exponent = np.frexp(array)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.min(np.ldexp(digits & -digits, exponent - 53), axis=-1, where=digits != 0, initial=np.inf)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, 0)


def plain(given: Plain) -> Arguments:
    n, k = given.shape
    return {
        "x": given.normal(given.rows, k),
        "w": given.weights(n, k),
        "bias": given.normal(n) if given.options else None,
    }


def plain_experts(given: Plain) -> Arguments:
    """Every expert is chosen, so that a benchmark's floor counts the right bytes."""
    rows, (n, k) = given.rows, given.shape
    n_experts = min(2 * rows, given.size(4, 8))
    experts = given.draw.random.permutation(np.arange(2 * rows, dtype=np.int32) % n_experts).reshape(rows, 2)
    x = given.normal(rows, 2, k) if given.options else given.normal(rows, k)
    return {"x": x, "w": given.weights(n_experts, n, k), "experts": experts}


register_cases(
    ops.linear,
    cases,
    expect,
    count=len(REGIMES),
    formats=FORMATS,
    axes={"x": "outer rows k", "w": "n k", "bias": "n"},
    plain=plain,
    tiled={"x": 0, "w": 1},
)
register_cases(
    ops.expert_linear,
    expert_cases,
    expect_experts,
    count=len(EXPERT_REGIMES),
    formats=FORMATS,
    axes={"x": "tokens k|tokens top_k k", "experts": "tokens top_k", "w": "n_experts n k"},
    plain=plain_experts,
    tiled={"x experts": 0},
)
