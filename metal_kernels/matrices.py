"""Kernels work on matrices. These give them one for a tensor with any number of leading axes."""

import math

import torch


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    """All leading axes as one. It is a copy only when they have no common stride."""
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def copy_back(out: torch.Tensor, matrix: torch.Tensor) -> None:
    """Once a kernel has filled `matrix = as_matrix(out)`, make sure that `out` has the values too."""
    if matrix is not out and matrix.data_ptr() != out.data_ptr():
        out.copy_(matrix.view(out.shape))
