"""Chooses the kernels that a module runs on."""

from typing import Any

import torch
from torch import Tensor

from lowbit.nn import reference

BACKENDS = ("triton", "metal")


def check_backend(context: str, backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"{context}: backend is {backend!r}, but must be 'triton', 'metal' or None.")


def kernels_for(tensor: Tensor, backend: str | None) -> Any:
    """By default Triton for CUDA, Metal for MPS, and the JAX reference for the CPU."""
    # Imported late because Triton exists for Linux only.
    if backend == "triton" or (backend is None and tensor.is_cuda):
        import lowbit.triton_kernels

        return lowbit.triton_kernels
    if backend == "metal" or tensor.is_mps:
        import lowbit.metal_kernels

        return lowbit.metal_kernels
    return reference


def autocast(x: Tensor) -> Tensor:
    """`x` as autocast would hand it to one of torch's matmuls."""
    kind = "cuda" if x.is_cuda else x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x
