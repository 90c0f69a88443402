"""Registers the planners under `torch.ops.lowbit_triton`, and caches their plans.

Checking and planning a call take longer than a small kernel does. Both depend only on the call's signature: its
arguments, less the tensors' values and addresses. So a signature that has been seen goes straight to its plan.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowbit.caches import on_clear
from lowbit.frameworks.torch_backend import TorchBackend, plain_arguments
from lowbit.ops import Op, Spec
from lowbit.ops.trees import map_arrays
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.runtime.plan import OVERRIDES
from lowbit.triton_kernels.runtime.torch_executor import TorchPlan

MAX_PLANS = 4096  # a growing KV cache brings a new signature at every step

_SCALARS = frozenset({bool, int, float, str, torch.dtype})
_plans: dict[tuple[Any, ...], tuple[TorchPlan, Any]] = {}
on_clear(_plans.clear)


class TritonBackend(TorchBackend):
    def eager(self, op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
        returns = op.returns

        def run(*values: Any) -> Any:
            out, key, tensors, addresses = values[0], [run, OVERRIDES.get()], [], []  # type: ignore[var-annotated]
            cacheable = _describe(values, key, tensors, addresses)
            found = _plans.get(signature := tuple(key)) if cacheable else None
            if found is None:
                found = self._plan(op, implementation, out, values[1:], tensors := [])
                addresses = [tensor.data_ptr() for tensor in tensors]
                if cacheable:
                    if len(_plans) >= MAX_PLANS:
                        _plans.clear()
                    _plans[signature] = found
            if out is not None or op.mutates:
                self.check_writes(op, values[1:], out)
            plan, specs = found
            results = plan.run(tensors, addresses)
            if returns is Spec:
                return results[0] if out is None else out
            if returns is QuantizedTensor:
                return replace(specs, arrays=dict(zip(specs.arrays, results)))
            return tuple(results) or None

        return run

    def _plan(
        self, op: Op[...], planner: Callable[..., None], out: Tensor | None, arguments: Any, tensors: list[Tensor]
    ) -> tuple[TorchPlan, Any]:
        """The plan and the results' specs. Collects the tensors in the order that `_describe` does."""
        specs, device = self.check(op, arguments, out)
        plan = TorchPlan(device)
        given, *inputs = map_arrays(lambda x: plan.add_input(x, tensors), [out, *plain_arguments(op, arguments)])
        planner(plan, given or map_arrays(plan.add_result, specs), *inputs)
        return plan, specs


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], addresses: list[int]) -> bool:
    """Extends the three lists. Gives False if a value is of a kind whose signature it does not know."""
    for value in values:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind is Tensor or kind is torch.nn.Parameter:
            try:
                address = value.data_ptr()
            except RuntimeError:  # it is sparse, which the checks will say
                return False
            tensors.append(value)
            addresses.append(address)
            key += value.shape, value.stride(), value.dtype, value.device, address & 15
        elif kind in _SCALARS:
            key += kind, value
        elif kind is QuantizedTensor:
            key += value.format, value.shape, value.block_size, value.nested_block_size, *value.arrays
            if not _describe(value.arrays.values(), key, tensors, addresses):
                return False
        elif kind is tuple or kind is list:
            key += list, len(value)
            if not _describe(value, key, tensors, addresses):
                return False
        else:
            return False
    return True


BACKEND = TritonBackend("lowbit_triton", ("cuda", "cpu"))
register = BACKEND.register
