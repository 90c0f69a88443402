"""Shows a case's values, and where a result is wrong."""

from typing import Any

import numpy as np

from lowbit import ref
from lowbit.conformance.case import Case
from lowbit.conformance.oracle import evaluate
from lowbit.conformance.verdict import ErrorMap, Mismatch
from lowbit.tensor import QuantizedTensor

MOST_SHOWN = 8
MOST_BYTES_SHOWN = 36
MOST_DECODED = 2**16
MAP_ROWS, MAP_COLUMNS = 64, 128


def values_of(case: Case) -> str:
    """The call, and a line for each array."""
    return "\n".join([str(case), *(line for name, value in case.arguments.items() for line in _lines(name, value))])


def _lines(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [line for index, item in enumerate(value[:MOST_SHOWN]) for line in _lines(f"{name}[{index}]", item)]
    if isinstance(value, QuantizedTensor) and 0 < value.nbytes <= MOST_DECODED:
        data = value.arrays["data"].tobytes()
        usual = value.declaration.code if value.declaration.has_own_code else ()
        sides = {key: array for key, array in value.arrays.items() if key not in ("data", "nested_code")}
        return [
            *_decoded(name, evaluate(ref.dequantize, value).ravel()),
            f"{name}.data = {data[:MOST_BYTES_SHOWN].hex(' ')}{' …' * (len(data) > MOST_BYTES_SHOWN)} (hex)",
            *(f"{name}.{key} = {_listed(array)}" for key, array in sides.items() if not np.array_equal(array, usual)),
        ]
    if not isinstance(value, np.ndarray) or not value.size:
        return []
    if value.size > MOST_SHOWN and np.count_nonzero(value) <= MOST_SHOWN // 2:
        others = [f"{name}{index.tolist()} = {_number(value[tuple(index)])}" for index in np.argwhere(value)]
        return [f"{name} = 0 everywhere" + f", but {', '.join(others)}" * bool(others)]
    return [f"{name} = {_listed(value)}"]


def _decoded(name: str, weights: np.ndarray) -> list[str]:
    """Enough to show a whole block of most formats."""
    starts = range(0, min(len(weights), 4 * MOST_SHOWN), MOST_SHOWN)
    return [f"{name} from weight {start} = {_listed(weights[start : start + MOST_SHOWN])}" for start in starts]


def _listed(array: np.ndarray) -> str:
    return f"[{', '.join(map(_number, array.flat[:MOST_SHOWN]))}{', …' * (array.size > MOST_SHOWN)}]"


def _number(value: Any) -> str:
    return str(value) if isinstance(value, np.integer) else f"{float(value):.6g}"


def worst_row(mismatch: Mismatch) -> str:
    """What was expected and what came, around the worst element and in columns."""
    *row, column = mismatch.worst or (0,)
    start = column - column % MOST_SHOWN
    window: Any = (*row, slice(start, start + MOST_SHOWN))
    expected = mismatch.value.astype(mismatch.output.dtype)
    pairs = [list(map(_number, np.atleast_1d(array)[window])) for array in (expected, mismatch.output)]
    widths = [max(map(len, both)) for both in zip(*pairs)]
    wanted, got = ("  ".join(map(str.rjust, numbers, widths)) for numbers in pairs)
    where = ", ".join([*map(str, row), f"{start}:{start + len(widths)}"])
    return f"{mismatch.name}[{where}]\nexpected  {wanted}\ngot       {got}"


def error_map(mismatch: Mismatch) -> ErrorMap:
    wrong, shape = mismatch.wrong, mismatch.wrong.shape
    cells = (wrong * np.where(np.isfinite(mismatch.actual), 1, 2)).reshape(-1, shape[-1] if shape else 1)
    for axis, most in enumerate((MAP_ROWS, MAP_COLUMNS)):
        cells = np.maximum.reduceat(cells, np.unique(np.arange(most) * cells.shape[axis] // most), axis)
    return ErrorMap(mismatch.name, shape, tuple("".join(map(str, row)) for row in cells))
