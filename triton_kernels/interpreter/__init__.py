"""Runs ordinary `@triton.jit` kernels on the CPU, in a process that may also compile them."""

from collections.abc import Callable
from typing import Any

TWINS: dict[Callable[..., Any], Callable[..., Any]] = {}


def twin_of(intrinsic: Any) -> Callable[[Any], Any]:
    """Has the interpreter call the decorated function in place of `intrinsic`, which uses PTX or libdevice."""

    def register(twin: Any) -> Any:
        TWINS[intrinsic.fn] = twin.fn
        return twin

    return register
