"""Importing this lets a `QuantizedTensor` pass through `jax.jit` and `vmap`. Its arrays are the leaves."""

from collections.abc import Iterable
from typing import Any

import jax

from lowbit.arrays import AnyArray
from lowbit.ref.from_torch import without_torch
from lowbit.tensor import QuantizedTensor


def _flatten(w: QuantizedTensor) -> tuple[list[AnyArray], tuple[Any, ...]]:
    leaves = [without_torch(array) for array in w.arrays.values()]
    return leaves, (w.format, w.shape, tuple(w.arrays), w.block_size, w.nested_block_size)


def _unflatten(static: tuple[Any, ...], leaves: Iterable[AnyArray]) -> QuantizedTensor:
    format, shape, names, *block_sizes = static
    return QuantizedTensor(format, shape, dict(zip(names, leaves)), *block_sizes)


jax.tree_util.register_pytree_node(QuantizedTensor, _flatten, _unflatten)
