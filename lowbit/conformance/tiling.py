"""Runs a small case repeated along one axis on the device, to reach sizes that no float64 reference could."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowbit.arrays import to_numpy, to_torch
from lowbit.conformance.calls import torch_dtypes, with_guarded_allocations
from lowbit.conformance.case import Case, map_arrays, map_leaves
from lowbit.tensor import QuantizedTensor


def call_tiled(function: Callable[..., Any], case: Case, device: str) -> list[Any]:
    """The least and the greatest that any copy gave for each element. Every copy is in bounds if both are."""
    assert case.tiling is not None
    names, copies, axis = case.tiling
    arguments = map_arrays(lambda array: to_torch(array).to(device, copy=True), case.arguments)
    for name in names:
        arguments[name] = _resized(
            arguments[name], lambda x: x.repeat(copies, *[1] * (x.ndim - 1)), lambda rows: rows * copies
        )
    result = with_guarded_allocations(function)(**torch_dtypes(arguments))

    def folded(extreme: Callable[..., torch.Tensor]) -> Any:
        return _resized(result, lambda x: extreme(x.unflatten(axis, (copies, -1)), axis), lambda rows: rows // copies)

    return [map_arrays(to_numpy, folded(extreme)) for extreme in (torch.amin, torch.amax)]


def _resized(value: Any, convert: Callable[[torch.Tensor], torch.Tensor], rows: Callable[[int], int]) -> Any:
    def one(leaf: Any) -> Any:
        if not isinstance(leaf, QuantizedTensor):
            return convert(leaf)
        arrays = {name: array if name == "code" else convert(array) for name, array in leaf.arrays.items()}
        return replace(leaf, shape=(rows(leaf.shape[0]), *leaf.shape[1:]), arrays=arrays)

    return map_leaves(one, value)
