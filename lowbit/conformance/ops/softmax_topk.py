"""`softmax_topk` and `softmax_topk_dense`. Indices, and the zeros of masked and unchosen experts, are exact."""

import ml_dtypes
import numpy as np

from lowbit import ops
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import (
    DIVISION_ERROR,
    EXPONENT_ERROR,
    FLOAT32_ROUNDING,
    FUNCTION_ERROR,
    SMALLEST_NORMAL,
)
from lowbit.ref.softmax_topk import formula

# The shape of the logits, and k. From 512 rows on, a Triton program takes several rows.
SHAPES: tuple[tuple[tuple[int, ...], int], ...] = (
    ((128,), 8),
    ((513, 8), 2),
    ((2, 257, 17), 3),
    ((27, 60), 4),
    ((2, 5, 384), 6),
    ((9, 1024), 9),
    ((9, 33), 33),
    ((3, 100), 70),
    ((3, 9, 31), 1),
    ((8, 1), 1),
    ((2, 0, 16), 2),
)


def cases(draw: Draw) -> Arguments:
    shape, k = draw.sizes(draw.in_turn(*SHAPES), ((32, 8), 2), ((64, 64), 4), ((32, 128), 8), ((32, 256), 8))
    dtype: np.dtype = draw.in_turn(*FLOAT_DTYPES)
    ties, renormalize = draw.in_turn("last", "first"), draw.in_turn(True, False)
    logits = draw.floats(shape, dtype, scale=draw.one_of(1, 1, 8))
    rows = logits.reshape(-1, shape[-1])
    hostile = _hostile_rows(draw, shape[-1], dtype)
    # A third of the rows stay as they were drawn, beside the hostile ones.
    for row, kind in zip(draw.random.permutation(len(rows))[: 2 * len(rows) // 3], draw.random.permutation(hostile)):
        rows[row] = kind
    return {"logits": logits, "k": k, "ties": ties, "renormalize": renormalize}


def _hostile_rows(draw: Draw, experts: int, dtype: np.dtype) -> np.ndarray:
    def steps_above(value: float) -> np.ndarray:
        start = np.array(value, dtype).view(f"u{dtype.itemsize}")
        return (start + draw.integers((experts,), start.dtype, 0, 5)).view(dtype)

    normal = draw.floats((experts,), dtype, texture="normal")
    largest = float(ml_dtypes.finfo(dtype).max)
    far = [draw.floats((experts,), dtype, texture="positive", scale=size) for size in (4e3, largest**0.5, largest / 8)]
    rows = [
        # Past any finite number that a kernel might use for a mask, for padding or as the first maximum.
        *(-row for row in far),
        far[-1],
        np.full(experts, -largest),
        draw.sprinkle(np.full(experts, -np.inf), [-largest], 2),
        draw.sprinkle(normal, [largest, -largest, -np.inf], 4),
        normal.astype(np.float64) + draw.one_of(-1000, -120, 100, 1000),
        np.full(experts, np.nan),
        np.full(experts, -np.inf),
        draw.sprinkle(np.zeros(experts), [-0.0], experts),
        draw.sprinkle(normal, [np.nan, -np.nan, np.inf], 3),
        draw.sprinkle(normal, [np.inf], 2),
        draw.sprinkle(np.full(experts, -np.inf), [-200, -201], 2),
        draw.floats((experts,), dtype, texture="ties"),
        -np.abs(normal),
        np.where(normal > 0, steps_above(0.0), steps_above(-0.0)),  # subnormals, which the ranking must tell apart
        steps_above(1.0),  # too close for their probabilities to differ
    ]
    return np.stack([row.astype(dtype) for row in rows])


def expect(logits: np.ndarray, k: int, ties: str = "last", renormalize: bool = True) -> list[tuple[Expected, Expected]]:
    logits = widen(logits)
    weights, indices = evaluate(formula, logits, k=k, ties=ties, renormalize=renormalize)
    chosen = np.take_along_axis(logits, indices, axis=-1)
    summed, best = chosen if renormalize else logits, chosen[..., :1]

    def exp_error(logit: np.ndarray) -> np.ndarray:
        return np.exp(logit - best) * (FUNCTION_ERROR + EXPONENT_ERROR * np.nan_to_num(best - logit, posinf=0))

    total = np.exp(summed - best).sum(axis=-1, keepdims=True)
    total_error = exp_error(summed).sum(axis=-1, keepdims=True) / total + summed.shape[-1] * FLOAT32_ROUNDING
    # Two divisions, for a kernel that takes the whole softmax first and then renormalises.
    error = exp_error(chosen) / total + weights * (total_error + 2 * DIVISION_ERROR)
    bound = np.where(chosen == -np.inf, 0, error + logits.shape[-1] * SMALLEST_NORMAL)
    return [(Expected(weights, np.float32, bound, name="weights"), Expected(indices, np.int32, name="indices"))]


def expect_dense(logits: np.ndarray, k: int, ties: str = "last", renormalize: bool = True) -> list[tuple[Expected]]:
    [(weights, indices)] = expect(logits, k, ties, renormalize)
    value, bound = np.zeros(logits.shape), np.zeros(logits.shape)
    np.put_along_axis(value, indices.value, weights.value, axis=-1)
    np.put_along_axis(bound, indices.value, weights.bound, axis=-1)
    return [(Expected(value, logits.dtype, bound),)]


def plain(given: Plain) -> Arguments:
    return {"logits": given.normal(given.rows, 128), "k": 4, "ties": "last", "renormalize": not given.options}


SHARED = {"count": 2 * len(SHAPES), "axes": {"logits": "outer rows experts"}, "plain": plain, "tiled": {"logits": 0}}
register_cases(ops.softmax_topk, cases, expect, **SHARED)
register_cases(ops.softmax_topk_dense, cases, expect_dense, **SHARED)
