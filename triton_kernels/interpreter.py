"""Runs ordinary `@triton.jit` kernels on CPU tensors, in a process that may also compile them.

Triton's own switch, TRITON_INTERPRET, holds for a whole process. This module drives the same interpreter for one launch
at a time, repairs its bfloat16 arithmetic, and refuses an access outside the launch's tensors.
"""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from lowbit.arrays import BFLOAT16
from lowbit.triton_kernels import interpreter_shortcuts

# Interpreting patches triton.language for the whole process, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()

_BUILDER = interpreter.interpreter_builder
_twins: dict[Callable[..., Any], Callable[..., Any]] = {}


def twin_of(intrinsic: Any) -> Callable[[Any], Any]:
    """Have the interpreter call the decorated function in place of `intrinsic`, which holds assembly or libdevice."""

    def register(twin: Any) -> Any:
        _twins[intrinsic.fn] = twin.fn
        return twin

    return register


def interpret(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]) -> None:
    bound = kernel.signature.bind(*arguments, **{name: constants[name] for name in constants.keys() & kernel.arg_names})
    bound.apply_defaults()
    grid = (*grid, 1, 1)[:3]
    with LANGUAGE_LOCK, _interpreting(kernel.__name__, list(_extents(arguments))):
        values = [
            value if parameter.is_constexpr else _argument(value)
            for parameter, value in zip(kernel.params, bound.arguments.values())
        ]
        _BUILDER.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            _BUILDER.set_grid_idx(*index)
            kernel(*values)


def _argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_argument, value))
    return tl.full((), value, tl.float32) if isinstance(value, float) else interpreter._implicit_cvt(value)


def _extents(arguments: tuple[Any, ...]) -> Iterator[tuple[int, int]]:
    """For each tensor, the address of its first element and the one after its last."""
    for value in arguments:
        value = getattr(value, "base", value)  # a TensorDescriptor's tensor
        if isinstance(value, tuple):
            yield from _extents(value)
        elif isinstance(value, torch.Tensor) and value.numel():
            last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
            yield value.data_ptr(), value.data_ptr() + (last + 1) * value.element_size()


@functools.cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    # Not InterpretedFunction.__call__: that patches triton.language on every call and never undoes it.
    return interpreter.InterpretedFunction(_twins.get(function, function)).rewrite()


@contextlib.contextmanager
def _interpreting(name: str, extents: list[tuple[int, int]]) -> Iterator[None]:
    scope = interpreter._patch_lang(type("Both", (), {"__globals__": {"tl": tl, "core": tl.core}}))
    try:
        interpreter_shortcuts.install(scope)
        # Every jitted function becomes callable, Triton's own too, and also as a method: tl.sum(x) and x.sum().
        scope.set_attr(JITFunction, "__call__", lambda self, *args, **named: _as_python(self.fn)(*args, **named))
        scope.set_attr(
            JITFunction, "__get__", lambda self, x, _=None: self if x is None else functools.partial(self, x)
        )
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6, NumPy 2.4
        scope.set_attr(tl.constexpr, "__rmod__", lambda self, left: tl.constexpr(left % self.value))
        scope.set_attr(_BUILDER, "get_bf16", lambda value: _narrow(_BUILDER.get_fp32(value)))
        scope.set_attr(_BUILDER, "cast_impl", _cast)
        scope.set_attr(_BUILDER, "binary_op", _binary_op)
        scope.set_attr(_BUILDER, "create_dot", _dot)
        scope.set_attr(_BUILDER, "create_masked_load", functools.partial(_load, name, extents))
        scope.set_attr(_BUILDER, "create_masked_store", functools.partial(_store, name, extents))
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
            yield
    finally:
        scope.restore()


_Builder = type(_BUILDER)


def _cast(source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return _narrow(_Builder.cast_impl(_BUILDER, _widen(source), tl.float32))
    return _Builder.cast_impl(_BUILDER, _widen(source), target)


def _binary_op(left: Any, right: Any, op: Callable[..., Any]) -> Any:
    result = _Builder.binary_op(_BUILDER, _widen(left), _widen(right), op)
    return _narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32 else result


def _dot(left: Any, right: Any, acc: Any, precision: Any, *rest: Any) -> Any:
    if left.dtype.scalar == tl.float32 and precision.name == "TF32":
        left, right = _to_tf32(left), _to_tf32(right)
    # Summed in float64: a float32 sum would follow the order of this CPU's BLAS, and round more than a matrix unit.
    wide = interpreter.TensorHandle(acc.data.astype(np.float64), tl.float64)
    total = _Builder.create_dot(_BUILDER, _widen(left), _widen(right), wide, precision, *rest)
    return interpreter.TensorHandle(total.data.astype(acc.data.dtype), acc.dtype.scalar)


def _to_tf32(handle: Any) -> Any:
    """Tensor cores ignore the low 13 bits of a float32. The interpreter would use them, and hide the loss."""
    return interpreter.TensorHandle((handle.data.view(np.int32) & -0x2000).view(np.float32), tl.float32)


def _widen(handle: Any) -> Any:
    """The interpreter holds bfloat16 as uint16, and would compute on those integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(BFLOAT16).astype(np.float32), tl.float32)


def _narrow(handle: Any) -> Any:
    return interpreter.TensorHandle(handle.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)


def _load(name: str, extents: list[tuple[int, int]], pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
    _check_access(f"{name} loads", extents, pointers, mask)
    return _Builder.create_masked_load(_BUILDER, pointers, mask, *rest, **named)


def _store(name: str, extents: list[tuple[int, int]], pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _check_access(f"{name} stores", extents, pointers, mask)
    return _Builder.create_masked_store(_BUILDER, pointers, value, mask, *rest)


def _check_access(action: str, extents: list[tuple[int, int]], pointers: Any, mask: Any) -> None:
    addresses = pointers.data[np.asarray(mask.data, bool)]
    if not addresses.size:
        return
    size = max(1, pointers.dtype.element_ty.primitive_bitwidth // 8)
    first, end = int(addresses.min()), int(addresses.max()) + size
    if not any(start <= first and end <= stop for start, stop in extents):
        raise IndexError(f"{action} outside its tensors.")
    if int(np.bitwise_or.reduce(addresses)) % size:
        raise IndexError(f"{action} {size}-byte elements at a misaligned address.")
