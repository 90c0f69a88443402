"""Hands one dispatch to the C runtime."""

import ctypes
import functools
import mmap
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lowbit.metal_kernels.emulator.limits import MAX_BUFFERS, MAX_THREADS
from lowbit.metal_kernels.emulator.translate import ENTRY_PREFIX

# Races and the gaps in a view are tracked byte by byte, which takes up to 17 times a buffer's size.
MAX_TRACKED_BYTES = 4 << 20
_STACK_BYTES = 256 << 10  # as in runtime.h


class ShaderFault(RuntimeError):
    """A kernel did something that a GPU would let pass in silence."""


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("present", ctypes.c_char_p),
        ("writable", ctypes.c_bool),
        ("watched", ctypes.c_bool),
    )


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("stacks", ctypes.c_void_p),
        ("time_limit", ctypes.c_double),
        ("grid", ctypes.c_uint32 * 3),
        ("group_size", ctypes.c_uint32 * 3),
        ("buffer_count", ctypes.c_uint32),
        ("buffers", _Buffer * MAX_BUFFERS),
    )


def dispatch(
    library: ctypes.PyDLL,
    name: str,
    tensors: Sequence[torch.Tensor],
    writable: Mapping[int, bool],
    grid: Sequence[int],
    group_size: Sequence[int],
    time_limit: float,
) -> None:
    buffers = tuple(_describe(tensor, writable.get(index, False)) for index, tensor in enumerate(tensors))
    kernel = ctypes.cast(getattr(library, ENTRY_PREFIX + name), ctypes.c_void_p)
    sizes = ((*size, 1, 1)[:3] for size in (grid, group_size))
    stacks = _stacks()
    request = _Dispatch(kernel, ctypes.addressof(stacks), time_limit, *sizes, len(buffers), buffers)
    library.mtl_dispatch.restype = ctypes.c_char_p
    if fault := library.mtl_dispatch(ctypes.byref(request)):
        raise ShaderFault(f"{name}: {fault.decode()}")


def _describe(tensor: torch.Tensor, writable: bool) -> _Buffer:
    if tensor.is_contiguous() or not tensor.numel():
        return _Buffer(
            tensor.data_ptr(), tensor.nbytes, None, writable, writable and tensor.nbytes <= MAX_TRACKED_BYTES
        )
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    size = width + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides))
    if size > MAX_TRACKED_BYTES:
        return _Buffer(tensor.data_ptr(), size, None, writable, False)
    present = np.zeros(size, np.uint8)
    np.lib.stride_tricks.as_strided(present, (*tensor.shape, width), (*strides, 1))[...] = 1
    return _Buffer(tensor.data_ptr(), size, None if present.all() else present.tobytes(), writable, writable)


@functools.cache
def _stacks() -> ctypes.c_char:
    """A stack and a guard for each thread. Libraries share them, since a process may have only so many mappings."""
    return ctypes.c_char.from_buffer(mmap.mmap(-1, MAX_THREADS * 2 * _STACK_BYTES, mmap.MAP_PRIVATE))
