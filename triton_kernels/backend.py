"""Registers the planners under `torch.ops.lowbit_triton`, and caches their plans.

Checking and planning a call take longer than a small kernel does. Both depend only on the call's signature: its
arguments, less the tensors' values and addresses. So a signature that has been seen goes straight to its plan.
"""

import collections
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

# For each op. A growing KV cache brings a new signature at every step, and a large cache of those would keep Python's
# garbage collector busy.
MAX_PLANS = 256

_TENSORS = (Tensor, torch.nn.Parameter)
_BYTES = torch.uint8
_SCALARS = frozenset({bool, int, float, str, torch.dtype})


class TritonBackend(TorchBackend):
    def eager(self, op: Op[...], implementation: Callable[..., Any]) -> Callable[..., Any]:
        returns, plans = op.returns, collections.OrderedDict[tuple[Any, ...], tuple[TorchPlan, Any]]()
        on_clear(plans.clear)

        def run(*values: Any) -> Any:
            out, key, tensors, addresses = values[0], [OVERRIDES.get()], [], []  # type: ignore[var-annotated]
            try:
                signature = tuple(key) if _describe(values, key, tensors, addresses) else None
            except RuntimeError:  # from a tensor without strided memory, which the checks will name
                signature = None
            if signature is None or (found := plans.get(signature)) is None:
                found = self._plan(op, implementation, out, values[1:], tensors := [])
                described, addresses = len(addresses), [tensor.data_ptr() for tensor in tensors]
                if signature is not None and described == len(tensors):  # they differ if a flag was given as a tensor
                    plans[signature] = found
                    if len(plans) > MAX_PLANS:
                        plans.popitem(last=False)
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
        given = None if out is None else plan.add_input(out, tensors)
        inputs = plain_arguments(op, arguments, lambda tensor: plan.add_input(tensor, tensors))
        planner(plan, given or map_arrays(plan.add_result, specs), *inputs)
        return plan, specs


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], addresses: list[int]) -> bool:
    """Extends the three lists. Gives False if a value is of a kind whose signature it does not know."""
    for value in values:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind in _TENSORS:
            if not (address := value.data_ptr()) or value.is_neg():  # a lazily zero tensor has no address
                return False
            tensors.append(value)
            addresses.append(address)
            key += value.shape, value.stride(), value.dtype, value.device, address & 15
        elif kind in _SCALARS:
            key += kind, value
        elif kind is QuantizedTensor:
            # A model's weights are read on every call, so this takes the few facts that, with the format, fix a layout.
            arrays = value.arrays
            key += value.format, value.shape, value.block_size, value.nested_block_size, *arrays
            for array in arrays.values():
                if type(array) not in _TENSORS or not array.is_contiguous() or not (address := array.data_ptr()):
                    return False
                if (dtype := array.dtype) is not _BYTES and array.is_neg():
                    return False
                addresses.append(address)
                key += dtype, array.get_device(), address & 15
            tensors += arrays.values()
            key += (data := arrays["data"]).nbytes, data.is_cuda
        elif kind is tuple or kind is list:
            key += list, len(value)
            if not _describe(value, key, tensors, addresses):
                return False
        else:
            return False
    return True


BACKEND = TritonBackend("lowbit_triton", ("cuda", "cpu"))
register = BACKEND.register
