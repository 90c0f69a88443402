"""Registers the planners under `torch.ops.lowbit_triton`, and caches their plans.

Checking and planning a call take longer than a small kernel does. Both depend only on the call's signature: its
arguments, less the tensors' values and addresses. So a signature that has been seen goes straight to its plan.
"""

import collections
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from lowbit.caches import on_clear
from lowbit.frameworks.torch_backend import TorchBackend, is_mutated, plain_arguments
from lowbit.frameworks.torch_checks import clashes
from lowbit.frameworks.torch_signature import describe_call
from lowbit.ops import Op, Spec
from lowbit.ops.trees import map_arrays
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.runtime.plan import OVERRIDES
from lowbit.triton_kernels.runtime.torch_executor import TorchPlan

# For each op. A growing KV cache brings a new signature at every step, and a large cache of those would keep Python's
# garbage collector busy.
MAX_PLANS = 256

Planned = tuple[TorchPlan, Any, list[tuple[int, int, int, int]]]  # with the results' specs, and the `clashes`


class TritonBackend(TorchBackend):
    def eager(self, op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
        returns, plans = op.returns, collections.OrderedDict[tuple[Any, ...], Planned]()
        on_clear(plans.clear)

        def run(*values: Any) -> Any:
            out, key, tensors, addresses = values[0], [OVERRIDES.get()], [], []  # type: ignore[var-annotated]
            try:
                signature = tuple(key) if describe_call(values, key, tensors, addresses) else None
            except RuntimeError:  # from a tensor without strided memory, which the checks will name
                signature = None
            if signature is None or (found := plans.get(signature)) is None:
                found = self._plan(op, implementation, out, values[1:], tensors := [])
                described, addresses = len(addresses), [tensor.data_ptr() for tensor in tensors]
                if signature is not None and described == len(tensors):  # they differ if a flag was given as a tensor
                    plans[signature] = found
                    if len(plans) > MAX_PLANS:
                        plans.popitem(last=False)
            plan, specs, pairs = found
            for i, j, low, high in pairs:
                if low < addresses[j] - addresses[i] < high:
                    self.check_writes(op, values[1:], out)
                    break
            results = plan.run(tensors, addresses)
            if returns is Spec:
                return results[0] if out is None else out
            if returns is QuantizedTensor:
                return replace(specs, arrays=dict(zip(specs.arrays, results)))
            return tuple(results) or None

        return run

    def _plan(
        self, op: Op[...], planner: Callable[..., None], out: Tensor | None, arguments: Any, tensors: list[Tensor]
    ) -> Planned:
        """Collects the tensors in the order that `describe_call` does."""
        specs, device = self.check(op, arguments, out)
        self.check_writes(op, arguments, out)
        plan = TorchPlan(device)
        given = None if out is None else plan.add_input(out, tensors)
        inputs = plain_arguments(op, arguments, lambda tensor: plan.add_input(tensor, tensors))
        planner(plan, given or map_arrays(plan.add_result, specs), *inputs)
        if out is None and not op.mutates:
            return plan, specs, []
        written = [True] * (out is not None) + [is_mutated(op, name) for name, _ in op.arrays(arguments)]
        return plan, specs, clashes(tensors, written)


BACKEND = TritonBackend("lowbit_triton", ("cuda", "cpu"))
