"""Registers the launchers under `torch.ops.lowbit_triton`."""

from collections.abc import Callable
from typing import Any

from lowbit.frameworks.torch_backend import TorchBackend
from lowbit.ops import Op
from lowbit.triton_kernels.repeat import repeatable


class _Backend(TorchBackend):
    def eager(self, op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
        run = super().eager(op, implementation)
        repeated = run if op.mutates else repeatable(run)
        return lambda out, *arguments: (repeated if out is None else run)(out, *arguments)


BACKEND = _Backend("lowbit_triton", ("cuda", "cpu"))
register = BACKEND.register
