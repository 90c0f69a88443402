"""Skips the bookkeeping of Triton's interpreter, which takes ten times as long as the arithmetic. No result changes.

What a builtin checks, and the type that it gives, depend only on its signature: the types of its tensors and the values
of its constants. So the first call of a signature goes through Triton, and later ones straight to NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from lowbit.triton_kernels.interpreter.rules import RULES, Compute, Rule
from lowbit.triton_kernels.runtime.triton_private import (
    TensorHandle,
    interpreter,
    numpy_dtype_of,
    semantic,
    unwrap_constexpr,
)

_Tensor, _Constant, _Handle = tl.tensor, tl.constexpr, TensorHandle
_block_type_init, _tensor_init = tl.block_type.__init__, tl.tensor.__init__

# Types are keyed by name, since not all of them can be hashed.
_signatures: dict[tuple[Any, ...], tuple[Compute | None, dict[str, Any]]] = {}
_block_type_fields: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, np.dtype] = {}


def install(scope: Any) -> None:
    """Patch for as long as `scope` lasts, on top of the interpreter's own patches."""
    # The overflow check ends in an assertion that only runs in debug mode.
    scope.set_attr(semantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
    scope.set_attr(tl.block_type, "__init__", _init_block_type)
    scope.set_attr(tl.tensor, "__init__", _init_tensor)
    scope.set_attr(interpreter, "_get_np_dtype", _get_numpy_dtype)
    for name, rule in RULES.items():
        for owner in (tl, tl.tensor):
            if name in vars(owner):
                scope.set_attr(owner, name, _shortcut(name, getattr(owner, name), rule))


def _shortcut(name: str, builtin: Callable[..., Any], rule: Rule) -> Callable[..., Any]:
    def call(*arguments: Any, **named: Any) -> Any:
        signature: list[Any] = [name, *named]
        values = []
        for value in (*arguments, *named.values()) if named else arguments:
            if type(value) is _Constant:
                value = value.value
            if type(value) is _Tensor:
                signature.append(value.type.name)
                values.append(value.handle.data)
            else:
                signature.append(value if type(value) is int else repr(value))
                values.append(value)
        compute, fields = _signatures.get(tuple(signature), (None, {}))
        if compute is not None:
            result, handle = object.__new__(_Tensor), object.__new__(_Handle)
            handle.data, handle.dtype, handle.attr = compute(*values), fields["dtype"], {}
            result.__dict__ = {**fields, "handle": handle}
            return result
        result = builtin(*arguments, **named)
        if not fields:
            found = rule(result, *map(unwrap_constexpr, arguments), **named)
            _signatures[tuple(signature)] = found, _tensor_fields[result.type.name]
        return result

    return call


def _init_block_type(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = element_ty.name, *(getattr(size, "value", size) for size in shape)
    if key not in _block_type_fields:
        _block_type_init(self, element_ty, shape)
        _block_type_fields[key] = dict(vars(self))
    vars(self).update(_block_type_fields[key])


def _init_tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensor_fields:
        _tensor_init(self, None, type)
        _tensor_fields[type.name] = dict(vars(self))
    vars(self).update(_tensor_fields[type.name], handle=handle)


def _get_numpy_dtype(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = numpy_dtype_of(dtype)
    return _numpy_dtypes[dtype.name]
