"""For work on a kernel: launch it on torch tensors, compile it without a GPU, or change which kernel an op chooses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lowbit.triton_kernels.runtime.buffer import map_pointers
from lowbit.triton_kernels.runtime.plan import A100, CARDS, H100, RTX_4090, Card, overriding
from lowbit.triton_kernels.runtime.torch_executor import COMPILED, TorchPlan, card

__all__ = ["A100", "CARDS", "H100", "RTX_4090", "Card", "card", "compile_only", "launch", "overriding"]


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the current stream of a GPU, or in the interpreter. See `Plan.launch` for the arguments."""
    plan = TorchPlan(device)
    tensors: list[torch.Tensor] = []
    plan.launch(kernel, grid, *map_pointers(lambda tensor: plan.add_input(tensor, tensors), arguments), **constants)
    plan.run(tensors, [tensor.data_ptr() for tensor in tensors])


@contextlib.contextmanager
def compile_only(target: Card) -> Iterator[list[Any]]:
    """Within this, calls on CPU tensors compile for `target` and do not run. Yields the compiled kernels."""
    kernels: list[Any] = []
    token = COMPILED.set(kernels)
    try:
        with overriding(compile_for=target):
            yield kernels
    finally:
        COMPILED.reset(token)
