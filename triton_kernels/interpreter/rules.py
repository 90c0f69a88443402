"""Triton's commonest builtins in NumPy, for `shortcuts.py`.

A rule sees the result and the arguments of a call that Triton has checked and run. It gives the function that does the
same to the arrays and constants of any call with that signature, or None to leave them to Triton.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from lowbit.triton_kernels.runtime.triton_private import LOAD_OPTIONS, TensorHandle, builder

Compute = Callable[..., Any]
Rule = Callable[..., Compute | None]

_LIKE_NUMPY = (tl.int1, tl.int8, tl.int16, tl.int32, tl.int64, tl.float32)


def _like_numpy(*values: Any) -> bool:
    """Triton has bfloat16, promotes unsigned integers in its own way, and drops the sign of a constant zero."""
    return all(value.dtype in _LIKE_NUMPY if isinstance(value, tl.tensor) else str(value) != "-0.0" for value in values)


def _arithmetic(function: np.ufunc) -> Rule:
    def rule(result: tl.tensor, *operands: Any, **named: Any) -> Compute | None:
        if named or len(operands) != 2 or not _like_numpy(result, *operands):
            return None
        dtype = bool if result.dtype == tl.int1 else result.handle.data.dtype  # Triton holds some masks as int32
        return functools.partial(function, dtype=dtype, casting="unsafe")

    return rule


def _add(result: tl.tensor, left: tl.tensor, right: Any, **named: Any) -> Compute | None:
    if named or not left.dtype.is_ptr():
        return _arithmetic(np.add)(result, left, right, **named)
    size = np.array(max(1, left.dtype.element_ty.primitive_bitwidth // 8), np.uint64)
    return lambda address, offset: address + np.asarray(offset).astype(np.uint64) * size


def _on_integers(function: Compute) -> Rule:
    def is_signed(value: Any) -> bool:
        return (
            value.dtype in (tl.int32, tl.int64)
            if isinstance(value, tl.tensor)
            else type(value) is int and abs(value) < 2**31
        )

    return lambda result, *operands, **named: function if not named and all(map(is_signed, operands)) else None


def _where(result: tl.tensor, *operands: Any, **named: Any) -> Compute | None:
    dtype = result.handle.data.dtype
    if named or not _like_numpy(result, *operands):
        return None
    return lambda condition, x, y: np.where(condition, np.asarray(x, dtype), np.asarray(y, dtype))


def _cast(result: tl.tensor, x: tl.tensor, *options: Any, **named: Any) -> Compute | None:
    dtype = result.handle.data.dtype
    if x.dtype == result.dtype:
        return lambda data, *_: data
    if named.get("bitcast") or (x.dtype.is_ptr() and result.dtype.is_ptr()):
        return lambda data, *_: data.view(dtype)
    if len(options) + len(named) == 1 and all(
        t.is_int() or t.is_fp16() or t.is_fp32() for t in (x.dtype, result.dtype)
    ):
        return lambda data, _: data.astype(dtype)
    return None


def _reshape(result: tl.tensor, *_: Any, **__: Any) -> Compute:
    shape = result.handle.data.shape
    return lambda data, *_: data.reshape(shape)


def _constant(result: tl.tensor, *arguments: Any, **named: Any) -> Compute | None:
    if any(isinstance(value, tl.tensor) for value in (*arguments, *named.values())):
        return None
    return lambda *_: result.handle.data


def _join(result: tl.tensor, *_: Any, **__: Any) -> Compute:
    shape, dtype = result.handle.data.shape, result.handle.data.dtype

    def join(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
        joined = np.empty(shape, dtype)
        joined[..., 0], joined[..., 1] = even, odd
        return joined

    return join


def _load(result: tl.tensor, pointer: tl.tensor, *options: Any, **named: Any) -> Compute | None:
    mask, other = (*options, None, None)[:2]
    if isinstance(other, tl.tensor) or named.keys() & {"mask", "other"} or result.dtype == tl.int1:
        return None
    shape, dtype = result.handle.data.shape, pointer.dtype
    everywhere, zeros = np.ones(shape, bool), np.zeros(shape, np.uint64)
    others = TensorHandle(
        np.full(shape, tl.cast(0 if other is None else other, result.dtype).handle.data), result.dtype
    )

    def load(addresses: np.ndarray, *rest: Any) -> np.ndarray:
        pointers = TensorHandle(addresses if addresses.shape == shape else addresses + zeros, dtype)
        live = TensorHandle(everywhere if mask is None else np.logical_and(everywhere, rest[0]), tl.int1)
        return builder.create_masked_load(pointers, live, others, *LOAD_OPTIONS).data

    return load


RULES: dict[str, Rule] = {
    "__add__": _add,
    "__radd__": _add,
    "__sub__": _arithmetic(np.subtract),
    "__mul__": _arithmetic(np.multiply),
    "__rmul__": _arithmetic(np.multiply),
    "__mod__": _arithmetic(np.fmod),
    "__and__": _arithmetic(np.bitwise_and),
    "__or__": _arithmetic(np.bitwise_or),
    "__xor__": _arithmetic(np.bitwise_xor),
    "__lshift__": _arithmetic(np.left_shift),
    "__rshift__": _arithmetic(np.right_shift),
    "minimum": _arithmetic(np.minimum),
    "maximum": _arithmetic(np.maximum),
    "__floordiv__": _on_integers(lambda a, b: (a - np.fmod(a, b)) // b),  # towards zero
    "__lt__": _on_integers(operator.lt),
    "__ge__": _on_integers(operator.ge),
    "__eq__": _on_integers(operator.eq),
    "where": _where,
    "to": _cast,
    "__getitem__": _reshape,
    "reshape": _reshape,
    "permute": lambda *_, **named: None if named else np.ndarray.transpose,
    "join": _join,
    "arange": _constant,
    "full": _constant,
    "load": _load,
}
