"""Describes tensors to the shaders. torch passes neither strides nor types."""

import contextlib
import math
from collections.abc import Iterator

import torch

# In the order of ElementType in shaders/operands.h. None is an absent array.
ELEMENT_TYPES = (
    *(None, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.uint32, torch.int16, torch.uint16, torch.int8, torch.uint8),
)


def operand(tensor: torch.Tensor | None) -> list[int]:
    """The `Operand` for a vector or a matrix. For None it reads as zeros."""
    if tensor is None:
        return counting()
    return [ELEMENT_TYPES.index(tensor.dtype), 0, *(0, *tensor.stride())[-2:]]


def counting(start: int = 0, row_step: int = 0, column_step: int = 0) -> list[int]:
    """The `Operand` for integers that need no array: `start + row * row_step + column * column_step`."""
    return [ELEMENT_TYPES.index(None), start, row_step, column_step]


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """All leading axes as one, which is a copy only when the strides do not allow a view."""
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


@contextlib.contextmanager
def writing_matrix(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """`out` as a matrix for a kernel to fill. If that is a copy, it is copied back."""
    matrix = as_matrix(out)
    yield matrix
    if matrix.untyped_storage().data_ptr() != out.untyped_storage().data_ptr():
        out.copy_(matrix.view(out.shape))
