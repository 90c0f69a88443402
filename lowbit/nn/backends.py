"""Chooses the kernels that a module runs on."""

from typing import Any

from torch import Tensor

BACKENDS = ("triton", "metal")


def check_backend(context: str, backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"{context}: backend is {backend!r}, but must be 'triton', 'metal' or None.")


def kernels_for(tensor: Tensor, backend: str | None) -> Any:
    """On a CPU the default is Metal, whose emulator is far quicker than Triton's interpreter."""
    # Imported late because Triton exists for Linux only.
    if backend == "triton" or (backend is None and tensor.is_cuda):
        import lowbit.triton_kernels

        return lowbit.triton_kernels
    import lowbit.metal_kernels

    return lowbit.metal_kernels
