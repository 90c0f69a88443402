"""Reads a wrong result for a simple explanation: another order, another option, a factor, one region, a rounding."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowbit.arrays import FLOATS
from lowbit.conformance.case import Case, draw_case
from lowbit.conformance.memory import POISON
from lowbit.conformance.ops import OPS
from lowbit.conformance.runner import Outputs, expectation
from lowbit.conformance.shrink import axes_of, is_valid
from lowbit.conformance.simpler import changed_options, is_float, with_arguments
from lowbit.conformance.verdict import Mismatch, judge

GROUPS = (4, 8, 16, 32, 64, 128, 256)
FEWEST_FOR_A_PATTERN = 4
SAME = 0.02  # numbers this close count as equal, which allows for rounding to bfloat16
ROUNDING = 2.0**-5  # of the result's RMS: a smaller error looks like lost precision, and not like a wrong formula


class Wrong(NamedTuple):
    """A case, what the kernel gave for it, and the first of those outputs that is wrong."""

    case: Case
    outputs: Outputs
    mismatch: Mismatch


def other_option(results: Sequence[Wrong]) -> str | None:
    """Looks for a change of one option that makes every result right to which it applies."""
    tries = defaultdict[str, list[tuple[Case, Outputs]]](list)
    for case, outputs, _ in results:
        for name, value, words in _other_options(case):
            tries[words].append((with_arguments(case, **{name: value}), outputs))
    fits = (words for words, calls in tries.items() if all(itertools.starmap(_is_right, calls)))
    return next((f"The result is the right one for {words}." for words in fits), None)


def _is_right(case: Case, outputs: Outputs) -> bool:
    return is_valid(case) and judge(outputs, expectation(case)).failure is None


def other_order(wrong: Wrong) -> str | None:
    """Looks for an order of the result, or of the first argument, that makes the result right."""
    case, outputs, mismatch = wrong
    if mismatch.wrong.sum() < FEWEST_FOR_A_PATTERN:
        return None
    name, first = next(iter(case.arguments.items()))
    for words, order in _orders(mismatch.actual.shape[-1] if mismatch.actual.ndim else 0):
        if _is_right(case, tuple(x[..., order] if x is mismatch.output else x for x in outputs)):
            return f"The values are right, but in the wrong order: they fit with {words} along the last axis."
    for axis, label in reversed(list(enumerate(axes_of(case, name, first)))) if is_float(first) else ():
        for words, order in _orders(first.shape[axis]):
            other = with_arguments(case, **{name: first.take(order, axis)})
            moved = tuple(x.take(order, axis) if x.shape[axis : axis + 1] == order.shape else x for x in outputs)
            if _is_right(other, outputs) or _is_right(other, moved):
                fit = f"{name} with {words} along axis `{label or axis}`"
                return f"Elements are paired in the wrong order: the result is the right one for {fit}."
    return None


def _other_options(case: Case) -> Iterator[tuple[str, Any, str]]:
    op = OPS[case.op]
    for name, default in changed_options(case).items():
        yield name, default, f"{name}={default}, so {name} seems to be ignored"
    drawn = [draw_case(op, case.format, 0, index).arguments for index in range(4)]
    for name, value in case.arguments.items():
        if type(value) is int or (isinstance(value, np.ndarray) and value.dtype.kind in "iu"):
            for words, step in ((f"`{name} - 1`", -1), (f"`{name} + 1`", 1)):
                yield name, value + step if type(value) is int else np.array(np.asarray(value, np.int64) + step), words
        elif isinstance(value, bool):
            yield name, not value, f"{name}={not value}"
        elif isinstance(value, str) and name != "format":
            yield from (
                (name, other, f"{name}={other!r}") for other in sorted({each[name] for each in drawn} - {value})
            )
        elif any(parameter[:2] == (name, float) for parameter in op.definition.parameters):
            yield from ((name, other, f"{name}={other}") for other in (0.0, 1.0) if other != value)


def _orders(size: int) -> Iterator[tuple[str, np.ndarray]]:
    index = np.arange(size)
    if size and size % 2 == 0:
        yield "each two neighbours swapped", index ^ 1
    for group in sorted({group for group in (*GROUPS, size) if 2 < group <= size and size % group == group % 2 == 0}):
        halves, pairs = index.reshape(-1, 2, group // 2), index.reshape(-1, group // 2, 2)
        yield f"the halves of each {group} swapped", halves[:, ::-1].ravel()
        yield f"the halves of each {group} interleaved", halves.mT.ravel()
        yield f"the evens before the odds in each {group}", pairs.mT.ravel()
        yield f"each {group} reversed", index.reshape(-1, group)[:, ::-1].ravel()


def in_values(mismatch: Mismatch) -> str | None:
    """What the wrong elements' values have in common."""
    wrong, output = mismatch.wrong, mismatch.output
    got, wanted = mismatch.actual[wrong], mismatch.value[wrong]
    if (np.ascontiguousarray(output[wrong]).view(np.uint8) == POISON).all():
        return "The wrong elements were never written, or were read from outside an input: they hold the suite's NaN."
    if not np.isfinite(got).any() and np.isfinite(wanted).all():
        return "Every wrong element is a NaN or an Inf where a number belongs."
    if np.isfinite(got).all() and mismatch.non_finite[wrong].all():
        return "Every wrong element is a number where a NaN or an Inf belongs."
    if len(got) < FEWEST_FOR_A_PATTERN or not np.isfinite(got + wanted).all() or output.dtype.name not in FLOATS:
        return None
    if not got.any():
        return "Every wrong element is 0."
    return _precision(mismatch) or _factor_or_offset(mismatch)


def _precision(mismatch: Mismatch) -> str | None:
    got, wanted = mismatch.actual[mismatch.wrong], mismatch.value[mismatch.wrong]
    error = np.abs(got - wanted).max() / max(_rms(mismatch.value[np.isfinite(mismatch.value)]), np.abs(wanted).max())
    if error > ROUNDING:
        return None
    dtype = mismatch.output.dtype
    bits = [x.astype(dtype).view(f"i{dtype.itemsize}").astype(np.int64) for x in (got, wanted)]
    if (bits[1] - bits[0] == 1).all() and len(got) >= 16:
        return f"Every wrong element is one step too near zero: the conversion to {dtype} seems to truncate."
    if np.abs(bits[1] - bits[0]).max() == 1:
        return f"Every wrong element is off by one step of {dtype}: something is rounded that must not be."
    return (
        f"Only about {-math.log2(error):.0f} bits are right: something is rounded or approximated that must not be. "
        "float16 and TF32 keep 11 bits, and bfloat16 keeps 8."
    )


def _factor_or_offset(mismatch: Mismatch) -> str | None:
    actual, value, wrong = mismatch.actual, mismatch.value, mismatch.wrong
    width, index = wrong.shape[-1], np.flatnonzero(wrong)
    got, wanted = actual[wrong], value[wrong]
    runs = [(f"each run of {size}", index // size) for size in GROUPS[:1:-1]]
    for scope, groups in [("", 0 * index), ("each row", index // width), *runs, ("each column", index % width)]:
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        if 3 * len(first) > len(index):
            continue
        factors = np.bincount(group, got * wanted) / np.bincount(group, wanted * wanted)
        offsets = np.bincount(group, got - wanted) / np.bincount(group)
        for kind, numbers, fitted in (
            ("factor", factors, factors[group] * wanted),
            ("offset", offsets, wanted + offsets[group]),
        ):
            if (np.abs(got - fitted) <= SAME * np.abs(got) + SAME / 8 * _rms(got)).all() and _rms(got - fitted) < _rms(
                got - wanted
            ) / 8:
                if not scope:
                    return f"The wrong elements are off by a constant {kind} of {numbers[0]:.4g}."
                suspect = (
                    "a scale" if kind == "factor" else "a bias" if "column" in scope else "a zero point or a minimum"
                )
                return f"The wrong elements are off by a constant {kind} within {scope}, as when {suspect} is wrong."
    return None


def in_positions(mismatch: Mismatch) -> str | None:
    """Whether the wrong elements fill one region of an axis."""
    wrong = mismatch.wrong
    for axis, size in reversed(list(enumerate(wrong.shape))):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(axis=1))
        if len(hit) == size or size < 3 or wrong.take(hit, axis).mean() < 0.7:
            continue
        where = f"On axis {axis} of {mismatch.name}, of length {size}, only"
        if len(hit) == hit[-1] - hit[0] + 1 and (hit[0] == 0 or hit[-1] == size - 1):
            span = f"index {hit[0]} is" if len(hit) == 1 else f"indices {hit[0]} to {hit[-1]} are"
            return f"{where} {span} wrong."
        if len(hit) >= size // 2 > 2 and len(set(hit % 2)) == 1:
            return f"{where} the {'odd' if hit[0] % 2 else 'even'} indices are wrong."
    return None


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(array**2))) if array.size else 0.0
