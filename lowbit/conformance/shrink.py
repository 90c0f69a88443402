"""Cuts a failing case down to a small one that breaks the same rule."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowbit.arrays import FLOATS
from lowbit.conformance.case import Case, leaves, map_leaves
from lowbit.conformance.ops import OPS
from lowbit.conformance.packed import whole_blocks
from lowbit.tensor import QuantizedTensor, array_layout

SECONDS = 15.0  # for one failure: each new shape costs a compilation

Step = Callable[[Case], Iterator[Case]]


def shrink(case: Case, still_fails: Callable[[Case], bool], seconds: float = SECONDS) -> Case:
    """Take each step for as long as the case still fails, until none helps or the time is up."""
    deadline, tried = time.monotonic() + seconds, {case.digest()}

    def helps(candidate: Case) -> bool:
        if time.monotonic() > deadline or candidate.digest() in tried or not _is_valid(candidate):
            return False
        tried.add(candidate.digest())
        return still_fails(candidate)

    cuts = [functools.partial(_cuts, axis=axis) for axis in _sizes(case)]
    steps: list[Step] = [_plainer_calls, _fewer_items, *cuts, _default_options, _plainer_values, _joint_cuts]
    while True:
        start = case
        for step in steps:
            while (smaller := next(filter(helps, step(case)), None)) is not None:
                case = smaller
        if case is start:
            return case


def _is_valid(case: Case) -> bool:
    try:
        case.validate(OPS[case.op])
    except (ValueError, TypeError):
        return False
    return True


def _plainer_calls(case: Case) -> Iterator[Case]:
    yield replace(case, layouts={}, out=None, repeat=False, graph=False)
    for name in case.layouts:
        yield replace(case, layouts={other: layout for other, layout in case.layouts.items() if other != name})
    yield from (replace(case, out=None), replace(case, repeat=False), replace(case, graph=False))


def _fewer_items(case: Case) -> Iterator[Case]:
    for name, value in case.arguments.items():
        if isinstance(value, list):
            yield from (_with(case, name, value[part]) for part in _parts(len(value), 1))
        elif name == "k" and isinstance(value, int):
            yield from (_with(case, name, k) for k in (1, value // 2))


def _default_options(case: Case) -> Iterator[Case]:
    for name, parameter in OPS[case.op].definition.signature.parameters.items():
        if name in case.arguments and isinstance(parameter.default, bool | float | str | None):
            yield _with(case, name, parameter.default)


def _plainer_values(case: Case) -> Iterator[Case]:
    def finite(array: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(array), array, array.dtype.type(1))

    def whole(array: np.ndarray) -> np.ndarray:
        return np.asarray(np.round(array.astype(np.float64)), array.dtype)

    for name, value in case.arguments.items():
        if isinstance(value, np.ndarray) and value.dtype.name in FLOATS:
            with np.errstate(all="ignore"):
                plainer = [finite(value), whole(value)]
            yield from (_with(case, name, array) for array in plainer)


def _cuts(case: Case, axis: str) -> Iterator[Case]:
    unit = whole_blocks(case.format, 1) if axis == "k" and case.format else 1
    return (_cut(case, axis, part) for part in _parts(_sizes(case).get(axis, 0), unit))


def _joint_cuts(case: Case) -> Iterator[Case]:
    """Halves two axes at once, for those that belong together, as channels do with their frequencies."""
    even = [(axis, size // 2) for axis, size in _sizes(case).items() if size and size % 2 == 0 and axis != "k"]
    for (one, half), (other, other_half) in itertools.combinations(even, 2):
        yield _cut(_cut(case, one, slice(half)), other, slice(other_half))
        yield _cut(_cut(case, one, slice(half, None)), other, slice(other_half, None))


def _cut(case: Case, axis: str, part: slice) -> Case:
    size, arguments = _sizes(case)[axis], dict(case.arguments)

    def cut(name: str, array: Any) -> Any:
        # An axis of another length is broadcast, and stays whole.
        axes = zip(_axes(case, name, array), array.shape)
        index = tuple(part if found == (axis, size) else slice(None) for found in axes)
        return _cut_weights(array, index) if isinstance(array, QuantizedTensor) else np.array(array[index])

    for name in OPS[case.op].axes.keys() & arguments.keys():
        arguments[name] = map_leaves(functools.partial(cut, name), arguments[name])
    return replace(case, arguments=arguments)


def _parts(size: int, unit: int) -> list[slice]:
    """What to keep of an axis, the boldest first."""
    count = size // unit
    if count < 2:
        return []
    half, near = count // 2 * unit, [slice(size - unit), slice(unit, size)] if count <= 8 else []
    return [slice(unit), slice(min(2 * unit, half)), slice(half), slice(half, size), *near]


def _axes(case: Case, name: str, array: Any) -> list[str]:
    forms = [form.split() for form in OPS[case.op].axes[name].split("|")]
    form = next((form for form in forms if len(form) == len(array.shape)), forms[0])
    return ([""] * len(array.shape) + form)[len(form) :]


def _sizes(case: Case) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name in OPS[case.op].axes:
        for array in leaves(case.arguments.get(name)):
            for axis, size in zip(_axes(case, name, array), array.shape):
                sizes[axis] = max(size, sizes.get(axis, 0))
    return sizes


def _cut_weights(w: QuantizedTensor, index: tuple[slice, ...]) -> QuantizedTensor:
    shape = np.broadcast_to(0, w.shape)[index].shape
    format, data = w.declaration, w.arrays["data"]
    if format.flat:
        nibbles = format.values.width == 4
        codes = np.stack([data >> 4, data & 15], axis=1).ravel() if nibbles else data
        data = codes[: math.prod(w.shape)].reshape(w.shape)[index].flatten()
        data = np.pad(data, (0, len(data) % 2)).reshape(-1, 2) @ np.array([16, 1], np.uint8) if nibbles else data
    else:
        start, stop, _ = (end // w.block_size * format.block_bytes for end in index[-1].indices(w.shape[-1]))
        data = data[(*index[:-1], slice(start, stop))].copy()
    # A cut need not fall between scales, so the codes that stay take the first scales, not their own.
    layout = array_layout(format, shape, w.block_size, w.nested_block_size)
    arrays = {
        name: w.arrays[name][tuple(map(slice, size))].copy() for name, (size, _) in layout.items() if name != "data"
    }
    return replace(w, shape=shape, arrays={"data": data, **arrays})


def _with(case: Case, name: str, value: Any) -> Case:
    layouts = {other: layout for other, layout in case.layouts.items() if other != name or value is not None}
    return replace(case, arguments=case.arguments | {name: value}, layouts=layouts)
