"""The checks that only the two torch backends need: where tensors live, and what `out` may overlap."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lowbit.arrays import dtype_name, is_array
from lowbit.tensor import QuantizedTensor

_NEVER_NUMBERS = ("x", "rows", "positions")  # which may have no axes, so that a NumPy scalar passes for their array


@functools.cache
def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for any spelling that the shared checks accept."""
    return getattr(torch, dtype_name(dtype))


def common_device(op: str, kinds: tuple[str, ...], **arguments: Any) -> torch.device:
    """The one device of all array arguments, whose type must be among `kinds`. None and numbers are passed over."""
    device, first = None, ""
    for name, argument in arguments.items():
        for tensor in _arrays(name, argument):
            if not isinstance(tensor, torch.Tensor):
                cure = f" Use {name}.to(device)." if isinstance(argument, QuantizedTensor) else ""
                raise TypeError(f"{op}: {name} holds a {type(tensor).__name__}, but must hold a torch tensor.{cure}")
            if device is None:
                device, first = tensor.device, name
            elif tensor.device != device:
                raise ValueError(f"{op}: {name} is on {tensor.device}, but {first} is on {device}.")
    assert device is not None
    if device.type not in kinds:
        raise ValueError(f"{op}: {first} is on {device}, but this backend runs on {' or '.join(kinds)}.")
    return device


def writable(op: str, out: torch.Tensor, **inputs: Any) -> None:
    """Refuse an `out` that is broadcast, or that shares an element with an input."""
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride())) and out.numel():
        raise ValueError(f"{op}: out is broadcast (strides {list(out.stride())}), so its elements overlap.")
    storage = out.untyped_storage().data_ptr()
    for name, argument in inputs.items():
        for tensor in _arrays(name, argument):
            if tensor.untyped_storage().data_ptr() == storage and np.shares_memory(_span(tensor), _span(out)):
                raise ValueError(f"{op}: out overlaps {name}, but must have memory of its own.")


def _arrays(name: str, argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return (argument,)
    if isinstance(argument, QuantizedTensor):
        return argument.arrays.values()
    is_number = isinstance(argument, np.generic) and name not in _NEVER_NUMBERS
    return (argument,) if is_array(argument) and not is_number else ()


def _span(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for NumPy's exact overlap test. Its memory is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (tensor.data_ptr() or 1, True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
