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
                with recorded() as recording:
                    results = checked(*values)
                allocated = [] if out is not None else [results] if one_result else list(results)
                replays[signature] = replay_of(recording, tensors, allocated)
                if len(replays) > MAX_REPLAYS:
                    replays.popitem(last=False)
                return results
            if out is not None:
                self.check_writes(op, values[1:], out)
                replay(tensors)
                return out
            return replay(tensors)[0] if one_result else tuple(replay(tensors))

        return run


BACKEND = MetalBackend("lowbit_metal", ("mps", "cpu"))
register = BACKEND.register
