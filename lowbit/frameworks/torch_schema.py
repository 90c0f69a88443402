"""An op's arguments and results as torch's dispatcher takes them: tensors, lists of tensors and scalars."""

import ast
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lowbit.frameworks.torch_checks import torch_dtype
from lowbit.ops.definition import Array, ArrayOrInt, DType, Op, Spec
from lowbit.tensor import QuantizedTensor

_SCALARS = {DType: "ScalarType", int: "int", float: "float", bool: "bool", str: "str"}


class Schema:
    """Packed weights and sequences become three arguments: their tensors, their structure as text, and their sizes.

    `Array | int` becomes two, of which one is None.
    """

    def __init__(self, op: Op[...]) -> None:
        declared: list[str] = []
        self._kinds: list[str] = []
        for index, (name, kind, optional) in enumerate(op.parameters):
            tensor, mark = f"Tensor(a{index}!)" if name in op.mutates else "Tensor", "?" * optional
            if kind in (QuantizedTensor, Sequence):
                self._kinds.append("tree")
                declared += f"{tensor}[] {name}", f"str {name}_structure", f"SymInt[] {name}_sizes"
            elif kind is ArrayOrInt:
                self._kinds.append("tensor or int")
                declared += f"Tensor? {name}", f"SymInt? {name}_number"
            else:
                self._kinds.append("Tensor" if kind is Array else _SCALARS[kind])
                declared.append(f"{tensor if kind is Array else _SCALARS[kind]}{mark} {name}")
        tensors = ["Tensor[]"] if op.returns is QuantizedTensor else ["Tensor"] if op.returns is Spec else None
        self.text = f"{op.name}({', '.join(declared)}) -> ({', '.join(tensors or ['Tensor'] * len(op.returns))})"

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for kind, value in zip(self._kinds, arguments):
            if kind == "tree":
                tensors: list[Tensor] = []
                sizes: list[int] = []
                flat += [tensors, _flatten_tree(value, tensors, sizes), sizes]
            elif kind == "tensor or int":
                flat += [value, None] if isinstance(value, Tensor) else [None, value]
            elif kind == "ScalarType" and value is not None:
                flat.append(torch_dtype(value))
            else:
                flat.append(bool(value) if kind == "bool" and value is not None else value)
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        arguments, values = [], iter(flat)
        for kind, value in zip(self._kinds, values):
            if kind == "tree":
                value = _unflatten_tree(_parse(next(values)), iter(value), iter(next(values)))
            elif kind == "tensor or int":
                number = next(values)
                value = number if value is None else value
            arguments.append(value)
        return arguments


def flat_results(results: Any) -> Any:
    return list(results.arrays.values()) if isinstance(results, QuantizedTensor) else results


def _flatten_tree(value: Any, tensors: list[Tensor], sizes: list[int]) -> str:
    """Gives the structure as a Python literal: 0 for a tensor, a tuple for packed weights, and lists of those."""
    if value is None:
        return "None"
    if isinstance(value, Tensor):
        tensors.append(value)
        return "0"
    if isinstance(value, QuantizedTensor):
        tensors.extend(value.arrays.values())
        sizes.extend([value.block_size, value.nested_block_size or 0, *value.shape])
        return f"({value.format!r}, {len(value.shape)}, {', '.join([repr(name) for name in value.arrays])})"
    return f"[{', '.join([_flatten_tree(item, tensors, sizes) for item in value])}]"


def _unflatten_tree(structure: Any, tensors: Iterator[Tensor], sizes: Iterator[int]) -> Any:
    if isinstance(structure, list):
        return [_unflatten_tree(item, tensors, sizes) for item in structure]
    if isinstance(structure, tuple):
        format, ndim, *names = structure
        block_size, nested_block_size, *shape = itertools.islice(sizes, 2 + ndim)
        return QuantizedTensor(format, tuple(shape), dict(zip(names, tensors)), block_size, nested_block_size or None)
    return None if structure is None else next(tensors)


_parse = functools.cache(ast.literal_eval)
