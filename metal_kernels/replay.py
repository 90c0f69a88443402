"""Repeats a call's launches on other tensors of the same layouts, without checking or planning it again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

Launcher = TypeVar("Launcher", bound=Callable[..., None])


class Launch(NamedTuple):
    """`tensors` is the call's own tensors among the `arguments`, by position."""

    kernel: Callable[..., None]
    arguments: list[Any]
    tensors: dict[int, torch.Tensor]
    threads: Sequence[int]
    group_size: Sequence[int]


class Recording(NamedTuple):
    launches: list[Launch]
    scratch: list[torch.Tensor]


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def replayable(launcher: Launcher) -> Launcher:
    """Marks a launcher that reads no tensor's values, and fills its results only through shaders.

    It may still copy an argument or have a shader fill a copy of a result. Such a call is simply not replayed.
    """
    launcher.is_replayable = True  # type: ignore[attr-defined]
    return launcher


def scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Uninitialised memory for shaders to use within one call."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if (recording := _recording.get()) is not None:
        recording.scratch.append(tensor)
    return tensor


def run(launch: Launch) -> None:
    launch.kernel(*launch.arguments, threads=launch.threads, group_size=launch.group_size)
    if (recording := _recording.get()) is not None:
        recording.launches.append(launch)


@contextlib.contextmanager
def recorded() -> Iterator[Recording]:
    token = _recording.set(recording := Recording([], []))
    try:
        yield recording
    finally:
        _recording.reset(token)


def replay_of(
    recording: Recording, inputs: list[torch.Tensor], results: list[torch.Tensor]
) -> Callable[[list[torch.Tensor]], list[torch.Tensor]] | None:
    """A function from other inputs to their results, or None if it is unclear where a launch's tensor came from."""
    known = [*inputs, *results, *recording.scratch]
    indices = {_start(tensor): index for index, tensor in enumerate(known) if tensor.numel()}
    if len(indices) < sum(1 for tensor in known if tensor.numel()):  # two start at one place, but next time may not
        return None
    steps = []
    for kernel, arguments, tensors, threads, group_size in recording.launches:
        sources = [(position, indices.get(_start(tensor), -1)) for position, tensor in tensors.items()]
        if any(index < 0 for _, index in sources):
            return None
        constants = [None if position in tensors else value for position, value in enumerate(arguments)]
        steps.append((kernel, constants, sources, threads, group_size))
    allocations = [(tuple(tensor.shape), tensor.dtype) for tensor in known[len(inputs) :]]
    device, first, end = inputs[0].device, len(inputs), len(inputs) + len(results)

    def replay(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        for shape, dtype in allocations:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
        for kernel, constants, sources, threads, group_size in steps:
            arguments = constants.copy()
            for position, index in sources:
                arguments[position] = tensors[index]
            kernel(*arguments, threads=threads, group_size=group_size)
        return tensors[first:end]

    return replay


def _start(tensor: torch.Tensor) -> tuple[int, int]:
    """All that torch binds of a tensor. On MPS, `data_ptr` adds the two, and is no address."""
    return tensor.untyped_storage().data_ptr(), int(tensor.storage_offset()) * tensor.itemsize
