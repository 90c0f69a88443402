"""Compares what a backend returned with what the op allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lowbit.arrays import FLOATS, describe, dtype_name
from lowbit.conformance.op import Expected
from lowbit.conformance.roundings import SMALLEST_NORMAL


@dataclass(frozen=True)
class Failure:
    rule: str
    detail: str


@dataclass(frozen=True)
class Verdict:
    """`elements` counts the outputs that were checked, and `error` is the largest share of its bound that one used."""

    failure: Failure | None = None
    elements: int = 0
    error: float = 0.0
    wrong: int = 0


def judge(outputs: Sequence[np.ndarray], alternatives: Sequence[tuple[Expected, ...]]) -> Verdict:
    """The verdict under the permitted rounding that fits best."""
    wanted = alternatives[0]
    if len(outputs) != len(wanted):
        return Verdict(Failure("the result's form", f"expected {len(wanted)} outputs, got {len(outputs)}"))
    for actual, expected in zip(outputs, wanted):
        form = f"{dtype_name(expected.dtype)}{list(expected.value.shape)}"
        got = describe(actual) if isinstance(actual, np.ndarray) else f"a {type(actual).__name__}"
        if got != form:
            return Verdict(Failure("the result's form", f"{expected.name}: expected {form}, got {got}"))
    with np.errstate(all="ignore"):
        verdicts = [_combine([_judge_one(*pair) for pair in zip(outputs, option)]) for option in alternatives]
    return min(verdicts, key=lambda verdict: (verdict.wrong, verdict.error))


def _combine(verdicts: list[Verdict]) -> Verdict:
    return Verdict(
        next((verdict.failure for verdict in verdicts if verdict.failure), None),
        sum(verdict.elements for verdict in verdicts),
        max(verdict.error for verdict in verdicts),
        sum(verdict.wrong for verdict in verdicts),
    )


def _judge_one(output: np.ndarray, expected: Expected) -> Verdict:
    actual, value = output.astype(np.float64), expected.value.astype(np.float64)
    bound, non_finite, unspecified = (
        np.broadcast_to(part, value.shape) for part in (expected.bound, expected.non_finite, expected.unspecified)
    )
    finite = np.isfinite(value) & ~non_finite
    low, high = _interval(value, bound, output.dtype)
    same_non_finite = np.where(non_finite, ~np.isfinite(actual), (actual == value) | np.isnan(actual) & np.isnan(value))
    wrong = ~np.where(finite, (low <= actual) & (actual <= high), same_non_finite) & ~unspecified

    error = np.abs(actual - value) / (bound + _half_step(value, output.dtype))
    measured = finite & ~unspecified & np.isfinite(error)
    failure = None
    if wrong.any():
        at = np.unravel_index(np.argmax(np.where(wrong, np.where(measured, error, np.inf), -1)), value.shape)
        if not finite[at]:
            rule, allowed = "non-finite values", "NaN or Inf" if non_finite[at] else f"{value[at]}"
        elif bound[at] == 0:
            rule, allowed = "exact", f"exactly {value[at].astype(output.dtype).astype(np.float64):.9g}"
        else:
            rule, allowed = "error bound", f"{value[at]:.9g} ± {bound[at]:.3g} before rounding to {output.dtype}"
        if finite[at] and not np.isfinite(actual[at]):
            rule = "non-finite values"
        where = f"{expected.name}{[int(i) for i in at]}"
        failure = Failure(
            rule, f"{where}: expected {allowed}, got {actual[at]:.9g} ({wrong.sum()} of {wrong.size} wrong)"
        )
    return Verdict(
        failure, int((~unspecified).sum()), float(np.max(error, where=measured, initial=0)), int(wrong.sum())
    )


def _interval(value: np.ndarray, bound: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The outputs that a result within the bound can round to. Rounding is monotonic, so the ends decide."""
    low, high = value - bound, value + bound
    if dtype_name(dtype) in ("float32", "bfloat16"):
        low = np.where((low > 0) & (low < SMALLEST_NORMAL), 0, low)
        high = np.where((high < 0) & (high > -SMALLEST_NORMAL), 0, high)
    if dtype_name(dtype) in FLOATS:
        low, high = (np.asarray(end, np.float32).astype(dtype).astype(np.float64) for end in (low, high))
    return low, high


def _half_step(value: np.ndarray, dtype: np.dtype) -> np.ndarray | float:
    """The most that rounding to `dtype`, or flushing a subnormal, moves a value of this size."""
    if dtype_name(dtype) not in FLOATS:
        return 0.5
    limits = ml_dtypes.finfo(dtype)
    size = np.maximum(np.abs(value), float(limits.tiny))
    return np.maximum(np.exp2(np.floor(np.log2(size))) * float(limits.eps) / 2, SMALLEST_NORMAL)
