"""Changes that make a case plainer and keep its shapes."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowbit import ops
from lowbit.arrays import FLOATS
from lowbit.conformance.case import Case, map_arrays, repeat_first
from lowbit.conformance.draw import Draw
from lowbit.conformance.packed import draw_weights
from lowbit.formats.declaration import DEFAULT_ABSMAX_BLOCK_SIZE
from lowbit.formats.numpy_parts import read_part
from lowbit.tensor import QuantizedTensor


def with_arguments(case: Case, **changes: Any) -> Case:
    """The new values keep the layouts of the old."""
    for name in changes:
        if case.layouts.get(name) == "broadcast":
            changes[name] = map_arrays(repeat_first, changes[name])
    layouts = {name: layout for name, layout in case.layouts.items() if changes.get(name, layout) is not None}
    return replace(case, arguments=case.arguments | changes, layouts=layouts)


def changed_options(case: Case) -> dict[str, Any]:
    """The default of each argument that has one and is set to something else."""
    definition, found = ops.OPS[case.op], {}
    for name, kind, _ in definition.parameters:
        parameter, value = definition.signature.parameters[name], case.arguments.get(name)
        if name in case.arguments and parameter.default is not parameter.empty:
            default = np.dtype(parameter.default) if kind is ops.DType and parameter.default else parameter.default
            if (case.op, name) == ("quantize", "block_size") and value is not None:
                default = DEFAULT_ABSMAX_BLOCK_SIZE  # drawn cases give a number, so a kernel need not take None
            if type(value) is not type(default) or value != default:
                found[name] = default
    return found


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in FLOATS


def is_indices(value: Any) -> bool:
    """An int16 array of three axes is a pool of pages, whose words are no numbers."""
    return isinstance(value, np.ndarray) and not is_float(value) and (value.dtype, value.ndim) != (np.int16, 3)


def finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, array.dtype.type(1))


def ordinary(value: Any) -> Any:
    """Floats or weights of the same form, with values as in a model. Floats that were never negative stay so."""
    if not isinstance(value, QuantizedTensor):
        normal = np.random.default_rng(value.shape).standard_normal(value.shape)
        return np.array(normal if (value < 0).any() else np.abs(normal)).astype(value.dtype)
    if not value.declaration.flat:
        return draw_weights(Draw(0, "ordinary", value.format, 0), value.shape, "model")
    scales = {name: array for name, array in value.arrays.items() if is_float(array) and not name.endswith("code")}
    return replace(value, arrays={**value.arrays, **{name: ordinary(np.abs(array)) for name, array in scales.items()}})


def without_nesting(w: QuantizedTensor) -> QuantizedTensor:
    arrays = {"data": w.arrays["data"], "absmax": read_part(w, "scale"), "code": w.arrays["code"]}
    return replace(w, arrays=arrays, nested_block_size=None)
