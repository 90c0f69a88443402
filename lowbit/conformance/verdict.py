"""Compares what a backend returned with what the op allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lowbit.arrays import FLOATS, describe, dtype_name
from lowbit.conformance.op import Expected
from lowbit.conformance.roundings import SMALLEST_NORMAL

NON_FINITE = "non-finite values"
VALUE_RULES = ("exact", "error bound", NON_FINITE)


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


class ErrorMap(NamedTuple):
    """An output as a small matrix. A cell is 0 if right, 1 if wrong, and 2 if it has a wrong NaN or Inf."""

    name: str
    shape: tuple[int, ...]
    cells: tuple[str, ...]


class Mismatch:
    """One output beside what was expected of it, in float64 and element by element."""

    def __init__(self, output: np.ndarray, expected: Expected) -> None:
        self.name, self.output = expected.name, output
        self.actual, self.value = actual, value = output.astype(np.float64), expected.value.astype(np.float64)
        self.bound, either, self.unspecified = (
            np.broadcast_to(part, value.shape) for part in (expected.bound, expected.non_finite, expected.unspecified)
        )
        self.either, self.non_finite = either, either | ~np.isfinite(value)
        low, high = _interval(value, self.bound, output.dtype)
        same_non_finite = np.where(either, ~np.isfinite(actual), (actual == value) | np.isnan(actual) & np.isnan(value))
        self.wrong = ~np.where(self.non_finite, same_non_finite, (low <= actual) & (actual <= high)) & ~self.unspecified

    @property
    def worst(self) -> tuple[int, ...]:
        """The wrong number that is furthest off. Only if there is none, a wrong NaN or Inf."""
        overflows = ~np.isfinite(self.value.astype(self.output.dtype))
        distance = np.where(self.non_finite | overflows, 0, np.nan_to_num(np.abs(self.actual - self.value), posinf=0))
        return tuple(map(int, np.unravel_index(np.argmax(np.where(self.wrong, distance, -1)), self.wrong.shape)))


def first_mismatch(outputs: Sequence[np.ndarray], alternatives: Sequence[tuple[Expected, ...]]) -> Mismatch | None:
    """The first wrong output, under the permitted rounding that fits best."""
    options = [[Mismatch(*pair) for pair in zip(outputs, option)] for option in alternatives]
    best = min(options, key=lambda option: sum(each.wrong.sum() for each in option))
    return next((each for each in best if each.wrong.any()), None)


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
        verdicts = [_combine([_judge_one(Mismatch(*pair)) for pair in zip(outputs, option)]) for option in alternatives]
    return min(verdicts, key=lambda verdict: (verdict.wrong, verdict.error))


def _combine(verdicts: list[Verdict]) -> Verdict:
    return Verdict(
        next((verdict.failure for verdict in verdicts if verdict.failure), None),
        sum(verdict.elements for verdict in verdicts),
        max(verdict.error for verdict in verdicts),
        sum(verdict.wrong for verdict in verdicts),
    )


def _judge_one(found: Mismatch) -> Verdict:
    error = np.abs(found.actual - found.value) / (found.bound + _half_step(found.value, found.output.dtype))
    largest = np.max(error, where=~found.non_finite & ~found.unspecified & np.isfinite(error), initial=0)
    failure = _failure(found) if found.wrong.any() else None
    return Verdict(failure, int((~found.unspecified).sum()), float(largest), int(found.wrong.sum()))


def _failure(found: Mismatch) -> Failure:
    at, dtype = found.worst, found.output.dtype
    value, actual = found.value[at], found.actual[at]
    if found.non_finite[at]:
        rule, allowed = NON_FINITE, "NaN or Inf" if found.either[at] else f"{value}"
    elif found.bound[at] == 0:
        rule, allowed = "exact", f"exactly {value.astype(dtype).astype(np.float64):.9g}"
    else:
        rule, allowed = "error bound", f"{value:.9g} ± {found.bound[at]:.3g} before rounding to {dtype}"
    count = f"{found.wrong.sum()} of {found.wrong.size} wrong"
    detail = f"{found.name}{list(at)}: expected {allowed}, got {actual:.9g} ({count})"
    return Failure(rule if np.isfinite(actual) else NON_FINITE, detail)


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
