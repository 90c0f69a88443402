"""Hands one dispatch to the C runtime."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch

from lowbit.metal_kernels.emulator.limits import MAX_BUFFERS, MAX_THREADS
from lowbit.metal_kernels.emulator.program import Program
from lowbit.metal_kernels.emulator.translate import ENTRY_PREFIX

# Races and the gaps in a view are tracked byte by byte, which takes up to 17 times a buffer's size.
MAX_TRACKED_BYTES = 4 << 20
_STACK_BYTES = 256 << 10  # as in runtime.h


class ShaderFault(RuntimeError):
    """A kernel did something that a GPU would let pass in silence."""


class Counts(ctypes.Structure):
    """What one dispatch did. Bytes are summed over all threads, barriers over all threadgroups."""

    _fields_ = (
        ("loaded", ctypes.c_uint64 * MAX_BUFFERS),  # bytes, by buffer
        ("stored", ctypes.c_uint64 * MAX_BUFFERS),
        ("threadgroup_loaded", ctypes.c_uint64),
        ("threadgroup_stored", ctypes.c_uint64),
        ("threadgroup_memory", ctypes.c_uint64),  # the bytes that one threadgroup holds
        ("threadgroups", ctypes.c_uint64),
        ("barriers", ctypes.c_uint64),
        ("matrix_products", ctypes.c_uint64),
    )


class Launch(NamedTuple):
    program: Program
    kernel: str
    counts: Counts


_launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)


@contextlib.contextmanager
def counting() -> Iterator[list[Launch]]:
    """Gives a list that gains a `Launch` for each dispatch in the block."""
    launches: list[Launch] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)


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
        ("threadgroup_lengths", ctypes.c_uint32 * MAX_BUFFERS),
        ("strict", ctypes.c_bool),
        ("counts", ctypes.POINTER(Counts)),
        ("buffer_count", ctypes.c_uint32),
        ("buffers", _Buffer * MAX_BUFFERS),
    )


def dispatch(
    library: ctypes.PyDLL,
    program: Program,
    name: str,
    tensors: Sequence[torch.Tensor],
    writable: Mapping[int, bool],
    grid: Sequence[int],
    group_size: Sequence[int],
    threadgroup_memory: Sequence[int],
) -> None:
    buffers = tuple(
        _describe(tensor, writable.get(index, False), program.strict) for index, tensor in enumerate(tensors)
    )
    kernel = ctypes.cast(getattr(library, ENTRY_PREFIX + name), ctypes.c_void_p)
    sizes = ((*size, 1, 1)[:3] for size in (grid, group_size))
    request = _Dispatch(kernel, ctypes.addressof(_stacks()), program.time_limit, *sizes, tuple(threadgroup_memory))
    request.strict, request.buffer_count, request.buffers = program.strict, len(buffers), buffers
    if (launches := _launches.get()) is not None:
        launches.append(Launch(program, name, Counts()))
        request.counts = ctypes.pointer(launches[-1].counts)
    library.mtl_dispatch.restype = ctypes.c_char_p
    if fault := library.mtl_dispatch(ctypes.byref(request)):
        raise ShaderFault(f"{name}: {fault.decode()}")


def _describe(tensor: torch.Tensor, writable: bool, strict: bool) -> _Buffer:
    watched = writable and strict
    if tensor.is_contiguous() or not tensor.numel():
        return _Buffer(tensor.data_ptr(), tensor.nbytes, None, writable, watched and tensor.nbytes <= MAX_TRACKED_BYTES)
    width = tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    size = width + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides))
    if size > MAX_TRACKED_BYTES:
        return _Buffer(tensor.data_ptr(), size, None, writable, False)
    present = np.zeros(size, np.uint8)
    np.lib.stride_tricks.as_strided(present, (*tensor.shape, width), (*strides, 1))[...] = 1
    return _Buffer(tensor.data_ptr(), size, None if present.all() else present.tobytes(), writable, watched)


@functools.cache
def _stacks() -> ctypes.c_char:
    """A stack and a guard for each thread. Libraries share them, since a process may have only so many mappings."""
    return ctypes.c_char.from_buffer(mmap.mmap(-1, MAX_THREADS * 2 * _STACK_BYTES, mmap.MAP_PRIVATE))
