"""Runs ordinary `@triton.jit` kernels on the CPU, in a process that may also compile them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from lowbit.triton_kernels.runtime.triton_private import TensorHandle

TWINS: dict[Callable[..., Any], Callable[..., Any]] = {}


def twin_of(intrinsic: Any) -> Callable[[Any], Any]:
    """Has the interpreter call the decorated function in place of `intrinsic`, which uses PTX or libdevice."""

    def register(twin: Any) -> Any:
        TWINS[intrinsic.fn] = twin.fn
        return twin

    return register


def take_on_host(table: bytes, index: Any) -> Any:
    """For a twin: entries of a float32 table that is not among the launch's buffers."""
    return tl.tensor(
        TensorHandle(np.frombuffer(table, np.float32)[index.handle.data], tl.float32), index.to(tl.float32).type
    )
