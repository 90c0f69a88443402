"""Gives each reference its op's signature and checks. JAX has no `out=`."""

from collections.abc import Callable
from typing import Any

from lowbit.arrays import dtype_name
from lowbit.ops import DType, Op
from lowbit.ref.from_torch import accepts_torch


def register(op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
    dtypes = [parameter.kind is DType for parameter in op.parameters]

    @accepts_torch
    def call(out: None, *arguments: Any) -> Any:
        op.check(arguments)
        return implementation(*(dtype_name(x) if named and x is not None else x for x, named in zip(arguments, dtypes)))

    return op.public_function(call, with_out=False)
