"""Lets the references take torch tensors, on any device, without importing torch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from lowbit.arrays import AnyArray, is_torch, to_numpy

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_torch(array: AnyArray) -> AnyArray:
    """A torch tensor as a NumPy array, which JAX accepts. Anything else is left as it is."""
    return to_numpy(array) if is_torch(array) else array


def accepts_torch(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(op)
    def call(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        arguments, named = jax.tree.map(without_torch, (arguments, named))
        return op(*arguments, **named)

    return call
