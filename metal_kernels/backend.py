"""Registers the launchers under `torch.ops.lowbit_metal`, and replays the calls whose signature it has seen."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from lowbit.frameworks.torch_backend import TorchBackend
from lowbit.frameworks.torch_signature import describe_call
from lowbit.metal_kernels.replay import recorded, replay_of
from lowbit.ops import Op, Spec

MAX_REPLAYS = 256  # for each op, since a growing KV cache brings a new signature at every step


class MetalBackend(TorchBackend):
    def eager(self, op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
        checked, one_result = super().eager(op, implementation), op.returns is Spec
        if not hasattr(implementation, "is_replayable"):
            return checked
        replays = collections.OrderedDict[tuple[Any, ...], Any]()

        def learn(signature: tuple[Any, ...], tensors: list[torch.Tensor], out: Any, *arguments: Any) -> Any:
            """Records a signature's second call, since many never come again."""
            if signature not in replays:
                replays[signature] = None
                if len(replays) > MAX_REPLAYS:
                    replays.popitem(last=False)
                return checked(out, *arguments)
            with recorded() as recording:
                results = checked(out, *arguments)
            # The counts differ if a flag was given as a tensor, whose value the signature lacks.
            if len(tensors) == len(op.arrays(arguments)) + (out is not None):
                allocated = [] if out is not None else [results] if one_result else list(results or ())
                replays[signature] = replay_of(recording, tensors, allocated)
            return results

        def run(*values: Any) -> Any:
            out, key = values[0], []  # type: ignore[var-annotated]
            tensors: list[torch.Tensor] = []
            try:
                signature = tuple(key) if describe_call(values, key, tensors, []) else None
            except RuntimeError:  # from a tensor without strided memory, which the checks will name
                signature = None
            if signature is None:
                return checked(*values)
            if (replay := replays.get(signature)) is None:
                return learn(signature, tensors, *values)
            if out is not None or op.mutates:
                self.check_writes(op, values[1:], out)
            results = replay(tensors)
            if out is not None:
                return out
            return results[0] if one_result else tuple(results) or None

        return run


BACKEND = MetalBackend("lowbit_metal", ("mps", "cpu"))
register = BACKEND.register
