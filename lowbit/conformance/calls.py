"""Makes one call with a case's memory layout, and checks what the call did to memory."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from lowbit import ops
from lowbit.arrays import to_numpy
from lowbit.conformance.case import IN_PLACE, Case, arrays_in, map_arrays
from lowbit.conformance.memory import GuardedAllocations, Placed, place, reserve
from lowbit.conformance.verdict import Failure
from lowbit.frameworks.torch_checks import torch_dtype


class BrokenContract(Exception):
    """The call returned, but it misused memory or could not be captured."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.failure = Failure(rule, detail)


class PlacedCall:
    """A case's arguments in guarded memory: torch tensors on `device`, or NumPy views of them when that is None."""

    def __init__(self, function: Callable[..., Any], case: Case, device: str | None) -> None:
        self.function, self.device, definition = function, device or "cpu", ops.OPS[case.op]
        self.placed: list[tuple[str, Placed]] = []
        self.arguments = {name: self._lay_out(name, value, case) for name, value in case.arguments.items()}
        # The arguments that the call must write and return, and the names in `placed` of their memory.
        self.returned = self.written = definition.mutates
        if case.out is not None and "out" in inspect.signature(function).parameters:
            name = str(definition.in_place) if case.out == IN_PLACE else "out"
            if case.out != IN_PLACE:
                spec = case.specs()
                self.placed.append((name, reserve(spec.shape, np.dtype(spec.dtype), case.out, self.device)))
            self.arguments["out"] = dict(self.placed)[name].tensor
            self.returned, self.written = ("out",), (name,)
        self.arguments = map_arrays(to_numpy, self.arguments) if device is None else torch_dtypes(self.arguments)

    def __call__(self) -> Any:
        return self.function(**self.arguments)

    def checked(self) -> Any:
        """The result on the host. Raises BrokenContract, or whatever the function raises."""
        before = self._protected_bytes()
        result = self()
        # All are queued before one is read, since each wait lets another worker take the GPU.
        changes = [(old != new).any() for old, new in zip(before, self._protected_bytes())]
        for (name, _), changed in zip(self.placed, changes):
            if not changed:
                continue
            if name in self.written:
                raise BrokenContract("nothing outside out is written", f"bytes around {name} changed")
            raise BrokenContract("inputs are never written", f"{name} or the bytes around it changed")
        wanted = arrays_in([self.arguments[name] for name in self.returned])
        if wanted and list(map(id, arrays_in(result)[-len(wanted) :])) != list(map(id, wanted)):
            raise BrokenContract("the result is out", f"the call did not return {' and '.join(self.returned)}")
        return map_arrays(to_numpy, result)

    def _protected_bytes(self) -> list[torch.Tensor]:
        return [
            placed.bytes_around() if name in self.written else placed.buffer.clone() for name, placed in self.placed
        ]

    def _lay_out(self, name: str, value: Any, case: Case) -> Any:
        def one(array: np.ndarray) -> torch.Tensor:
            self.placed.append((name, place(array, case.layouts.get(name, "contiguous"), self.device)))
            return self.placed[-1][1].tensor

        return map_arrays(one, value)


def with_guarded_allocations(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with whatever it gets from `torch.empty` and its kin full of poison and between guards."""

    @functools.wraps(function)
    def guarded(**arguments: Any) -> Any:
        with GuardedAllocations() as allocations:
            result = function(**arguments)
        if (overrun := allocations.overrun()) is not None:
            raise BrokenContract("nothing outside an allocation is written", f"bytes around a new {overrun} changed")
        return result

    return guarded


def torch_dtypes(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: torch_dtype(value) if isinstance(value, np.dtype) else value for name, value in arguments.items()}


def call_on_jax(function: Callable[..., Any], case: Case) -> Any:
    # JAX narrows int64 unless told otherwise, which would change the case.
    wide = any(
        array.dtype == np.int64 and (array != array.astype(np.int32)).any() for array in arrays_in(case.arguments)
    )
    with jax.enable_x64(wide):
        return map_arrays(np.asarray, function(**map_arrays(jax.device_put, case.arguments)))


def replay_as_graph(call: PlacedCall) -> Any:
    """Capture the call in a CUDA graph while every input is zero, and replay it on the real inputs."""
    buffers = [placed.buffer for _, placed in call.placed]
    contents = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        buffer.zero_()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()  # libraries set up their workspace for a stream on first use, which a capture forbids
    graph = torch.cuda.CUDAGraph()
    # JAX's threads may call CUDA meanwhile, and the default mode would blame the capture.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        result = call()
    # Twice, so that the second replay meets the scratch memory of the first.
    for _ in range(2):
        for buffer, content in zip(buffers, contents):
            buffer.copy_(content)
        graph.replay()
    return map_arrays(to_numpy, result)
