"""Repeats an op's launches without the Python that chose them, which takes longer than a small kernel does.

What an op launches depends only on its signature: the arguments, less the tensors' addresses and values. The second
time that a signature comes, the call is recorded. If it only allocated and launched, later calls make the same
allocations and the same launches with their own addresses.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.launch import Launch, recording_launches

Op = TypeVar("Op", bound=Callable[..., Any])

MOST_SIGNATURES = 4096  # for each op; a growing cache of keys brings a new one at every step
SCRATCH_ALIGNMENT = 256

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype})
_ALLOCATORS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)


def repeatable(op: Op) -> Op:
    """For an op whose tensor arguments are all inputs. A call with `out=` is never repeated: it checks addresses."""
    known: dict[tuple[Any, ...], _Recording | bool] = {}  # True: seen once. False: cannot be repeated.

    @functools.wraps(op)
    def call(*arguments: Any, **named: Any) -> Any:
        addresses: list[int] = []
        values = (*arguments, *named.values()) if named else arguments
        signature = _signature(values, addresses) if named.get("out") is None else None
        if signature is None:
            return op(*arguments, **named)
        key = (*signature, *named) if named else tuple(signature)
        found = known.get(key)
        if type(found) is _Recording and found.device == torch._C._cuda_getDevice():
            return found.repeat(addresses)
        if found is True:
            with _Watcher() as watcher, recording_launches() as launches:
                result = op(*arguments, **named)
            try:
                known[key] = _Recording(addresses, watcher, launches, result)
            except _Untraceable:
                known[key] = False
            return result
        result = op(*arguments, **named)
        if found is None:
            if len(known) >= MOST_SIGNATURES:
                known.clear()
            known[key] = True
        return result

    return cast(Op, call)


def _signature(values: Any, addresses: list[int]) -> list[Any] | None:
    """None unless every value is of a known kind and every tensor is on a GPU. Collects the tensors' addresses."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _TENSORS and value.is_cuda:
            addresses.append(address := value.data_ptr())
            parts += value.shape, value.stride(), value.dtype, value.get_device(), address & 15
        elif kind in _PLAIN:
            parts += kind, value
        elif kind is QuantizedTensor and type(data := value.arrays["data"]) in _TENSORS and data.is_cuda:
            # No launch depends on the size of another array.
            parts += value.format, value.shape, value.block_size, value.nested_block_size, data.nbytes, *value.arrays
            for array in value.arrays.values():
                if not (type(array) in _TENSORS and array.is_contiguous()):
                    return None
                addresses.append(address := array.data_ptr())
                parts += array.dtype, array.get_device(), address & 15
        else:
            return None
    return parts


class _Watcher(TorchDispatchMode):
    """Notes the tensors that a call allocates, and whether it has torch do any work."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[torch.Tensor] = []
        self.only_allocates = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that skips it would spend seconds on importing it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.overloadpacket in _ALLOCATORS and result.is_contiguous():
            self.allocated.append(result)
        elif not function.is_view:
            self.only_allocates = False
        return result


class _Untraceable(Exception):
    """A call did more than allocate and launch, or launched on an address whose source is unknown."""


class _Recording:
    """A call's launches over a list of slots: the addresses of its inputs, results and scratch, then all the rest."""

    def __init__(self, inputs: list[int], watcher: _Watcher, launches: list[Launch], result: Any) -> None:
        self.returns_tuple = type(result) is tuple
        results = result if self.returns_tuple else (result,)
        scratch = {tensor.data_ptr(): tensor.nbytes for tensor in watcher.allocated}
        fresh = all(
            scratch.pop(tensor.data_ptr(), -1) == tensor.nbytes and tensor.is_contiguous() for tensor in results
        )
        addresses = [*inputs, *(tensor.data_ptr() for tensor in results), *scratch]
        if not (launches and watcher.only_allocates and fresh and len(set(addresses)) == len(addresses)):
            raise _Untraceable

        self.device = results[0].device.index
        self.results = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in results]
        sizes = (size + -size % SCRATCH_ALIGNMENT for size in scratch.values())
        *self.scratch_offsets, self.scratch_bytes = itertools.accumulate(sizes, initial=0)
        self.address_slots = {address: slot for slot, address in enumerate(addresses)}
        self.other_slots: list[Any] = []
        self.tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []  # slots that are built from earlier ones
        self.launches = [(kernel, grid, self._slot(arguments)) for kernel, grid, arguments in launches]

    def repeat(self, slots: list[Any]) -> Any:
        """`slots` starts as the addresses of the inputs."""
        stream, results = torch._C._cuda_getCurrentRawStream(self.device), []
        for layout in self.results:
            results.append(result := _empty_strided_cuda(*layout))  # goes round the dispatcher, as Inductor's code does
            slots.append(result.data_ptr())
        # From torch's allocator, but without the cost of a tensor.
        scratch = self.scratch_bytes and torch._C._cuda_cudaCachingAllocator_raw_alloc(self.scratch_bytes, stream)
        try:
            if self.scratch_offsets:
                slots += map(scratch.__add__, self.scratch_offsets)
            slots += self.other_slots
            for slot, build in self.tuples:
                slots[slot] = build(slots)
            for kernel, grid, slot in self.launches:
                kernel.start(grid, stream, slots[slot])
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return tuple(results) if self.returns_tuple else result

    def _slot(self, value: Any) -> int:
        if isinstance(value, torch.Tensor) and value.data_ptr() in self.address_slots:
            return self.address_slots[value.data_ptr()]
        if isinstance(value, tuple) and _PLAIN.issuperset(map(type, value)):
            value = tuple(value)
        elif isinstance(value, tuple):
            items, slot = [self._slot(item) for item in value], self._slot(None)
            # itemgetter is quick, but makes no tuple shorter than two.
            build = operator.itemgetter(*items) if len(items) > 1 else lambda slots: tuple(slots[i] for i in items)
            self.tuples.append((slot, build))
            return slot
        elif type(value) not in _PLAIN:
            raise _Untraceable
        self.other_slots.append(value)
        return len(self.address_slots) + len(self.other_slots) - 1
