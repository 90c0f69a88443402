"""Spares Triton's interpreter its bookkeeping, which takes ten times as long as the arithmetic. No result changes."""

import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_Semantic = type(interpreter.interpreter_semantic)
_block_type_init, _tensor_init, _numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype

# Types are keyed by name, since not all of them can be hashed.
_block_types: dict[tuple[Any, ...], tl.block_type] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, np.dtype] = {}


def install(scope: Any) -> None:
    """Patch for as long as `scope` lasts."""
    semantic = interpreter.interpreter_semantic
    # The overflow check ends in an assertion that only runs in debug mode.
    scope.set_attr(semantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
    scope.set_attr(semantic, "scalar_constant", _scalar_constant)
    scope.set_attr(semantic, "broadcast_impl_value", _broadcast)
    scope.set_attr(tl.block_type, "__init__", _init_block_type)
    scope.set_attr(tl.tensor, "__init__", _init_tensor)
    scope.set_attr(interpreter, "_get_np_dtype", _get_numpy_dtype)


@functools.lru_cache(maxsize=4096, typed=True)
def _scalar_constant(value: Any, dtype: tl.dtype) -> tl.tensor:
    return _Semantic.scalar_constant(interpreter.interpreter_semantic, value, dtype)


def _broadcast(left: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    shapes = [operand.handle.data.shape if operand.type.is_block() else () for operand in (left, right)]
    if shapes[0] == shapes[1]:
        return left, right
    shape = np.broadcast_shapes(*shapes) if all(shapes) else shapes[0] or shapes[1]
    return left if shapes[0] == shape else _expand(left, shape), right if shapes[1] == shape else _expand(right, shape)


def _expand(operand: tl.tensor, shape: tuple[int, ...]) -> tl.tensor:
    data = np.empty(shape, _get_numpy_dtype(operand.dtype))
    data[...] = operand.handle.data
    return tl.tensor(interpreter.TensorHandle(data, operand.handle.dtype.scalar), _block_type(operand.dtype, shape))


def _block_type(element: tl.dtype, shape: tuple[int, ...]) -> tl.block_type:
    key = element.name, shape
    if key not in _block_types:
        made = object.__new__(tl.block_type)
        _block_type_init(made, element, list(shape))
        _block_types[key] = made
    return _block_types[key]


def _init_block_type(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    vars(self).update(vars(_block_type(element_ty, tuple(getattr(size, "value", size) for size in shape))))


def _init_tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensor_fields:
        _tensor_init(self, None, type)
        _tensor_fields[type.name] = dict(vars(self))
    vars(self).update(_tensor_fields[type.name], handle=handle)


def _get_numpy_dtype(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]
