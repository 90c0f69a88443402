"""Describes tensors to the shaders. torch passes neither strides nor types."""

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
