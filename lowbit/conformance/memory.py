"""Lays arrays out in memory as callers really do, with poison all round them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lowbit.arrays import describe, to_torch
from lowbit.frameworks.torch_checks import torch_dtype

# contiguous   as allocated
# misaligned   buffer[1:].view(shape)
# padded       aligned columns of a wider buffer
# sliced       columns of a wider buffer, at an odd offset and pitch
# strided      every second element
# transposed   the last two axes swapped in memory
# permuted     axes 1 and 2 swapped in memory, as in [batch, heads, seq, dim]
# broadcast    a stride of zero on the first axis, whose entries are equal
WRITABLE_LAYOUTS = ("contiguous", "misaligned", "padded", "sliced", "strided", "transposed", "permuted")
LAYOUTS = (*WRITABLE_LAYOUTS, "broadcast")

POISON = 0xFF  # these bytes are a NaN in every float type, and -1 as an index
GUARD_ELEMENTS = 512
ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


@dataclass(frozen=True)
class Placed:
    """A tensor inside a larger buffer of bytes."""

    tensor: torch.Tensor
    buffer: torch.Tensor

    def bytes_around(self) -> torch.Tensor:
        """A copy of the buffer with the tensor's own elements blanked."""
        copy, size = self.buffer.clone(), self.tensor.element_size()
        strides = [stride * size for stride in self.tensor.stride()]
        copy.as_strided([*self.tensor.shape, size], [*strides, 1], self.tensor.storage_offset() * size).fill_(POISON)
        return copy


class GuardedAllocations(TorchFunctionMode):
    """Within this, a tensor that would be uninitialised holds poison and lies between guards.

    An allocator often hands back the last call's result, which would hide an output that is never written.
    """

    def __init__(self) -> None:
        super().__init__()
        self._guards: list[tuple[str, torch.Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = function(*args, **kwargs or {})
        if function not in ALLOCATORS or torch.compiler.is_compiling() or not _is_plain(made):
            return made
        name, dtype, device, shape, strides = describe(made), made.dtype, made.device, made.shape, made.stride()
        guard, size = GUARD_ELEMENTS * dtype.itemsize, made.untyped_storage().nbytes()
        del made  # it may take most of the GPU
        buffer = torch.full([guard + size + guard], POISON, dtype=torch.uint8, device=device)
        self._guards += [(name, buffer[:guard]), (name, buffer[-guard:])]
        return buffer.view(dtype).as_strided(shape, strides, GUARD_ELEMENTS)

    def overrun(self) -> str | None:
        """The first tensor whose guards were written."""
        queued = [(name, (guard != POISON).any()) for name, guard in self._guards]
        return next((name for name, written in queued if written), None)


def _is_plain(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_meta or tensor.requires_grad or tensor.dtype == torch.bool or tensor.layout != torch.strided
    return type(tensor) is torch.Tensor and not unusual


def place(array: np.ndarray, layout: str, device: str) -> Placed:
    """A tensor with the array's values."""
    placed = reserve(array.shape, array.dtype, layout, "cpu")
    target, source = placed.tensor, to_torch(array)
    if layout == "broadcast" and array.ndim:
        target, source = target[:1], source[:1]
    target.copy_(source)
    buffer = placed.buffer.to(device)
    view = placed.tensor
    return Placed(buffer.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset()), buffer)


def reserve(shape: tuple[int, ...], dtype: np.dtype, layout: str, device: str) -> Placed:
    """A tensor that holds poison."""
    strides, span = _strides(shape, layout)
    start = GUARD_ELEMENTS + {"misaligned": 1, "sliced": 3}.get(layout, 0)
    buffer = torch.full([(start + span + GUARD_ELEMENTS) * dtype.itemsize], POISON, dtype=torch.uint8, device=device)
    return Placed(buffer.view(torch_dtype(dtype)).as_strided(shape, strides, start), buffer)


def _strides(shape: tuple[int, ...], layout: str) -> tuple[list[int], int]:
    """The strides, and the number of elements that they span."""
    order = list(range(len(shape)))
    if layout == "transposed" and len(shape) >= 2:
        order[-2:] = order[-1], order[-2]
    if layout == "permuted" and len(shape) >= 3:
        order[1:3] = 2, 1
    strides, span = [0] * len(shape), 2 if layout == "strided" else 1
    for axis in reversed(order):
        strides[axis], size = span, max(shape[axis], 1)
        if axis == len(shape) - 1:
            size += {"padded": 16 + -size % 16, "sliced": 5}.get(layout, 0)
        span *= size
    if layout == "broadcast" and shape:
        strides[0] = 0
    return strides, span
