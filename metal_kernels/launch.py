"""Compiles and launches kernels: MPS tensors through torch, CPU tensors through the emulator, by the same call."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from lowbit.metal_kernels import emulator, replay
from lowbit.metal_kernels.emulator.limits import MAX_GRID_SIZE
from lowbit.metal_kernels.sources import host_name, shader_constant, with_instances

LANES = shader_constant("common.h", "LANES")
FLOATS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}


class Shader:
    """A kernel in a file under shaders/. `shader[keys](...)` launches one instantiation, compiled on first use.

    Each of `parameters` maps the keys that one template parameter takes to their spelling in Metal.
    """

    every: ClassVar[list["Shader"]] = []

    def __init__(self, file: str, function: str, *parameters: Mapping[Any, str]) -> None:
        self.file, self.function, self._parameters = file, function, parameters
        Shader.every.append(self)

    def instances(self) -> Iterator[tuple[str, ...]]:
        """All template arguments that a launch can ask for."""
        return itertools.product(*(dict.fromkeys(spellings.values()) for spellings in self._parameters))

    def __getitem__(self, keys: Any) -> Callable[..., None]:
        keys = keys if len(self._parameters) > 1 else (keys,)
        arguments = tuple(spellings[key] for spellings, key in zip(self._parameters, keys, strict=True))
        return functools.partial(self._launch, arguments)

    def __call__(self, *buffers: Any, threads: Sequence[int], group_size: Sequence[int]) -> None:
        """Launches a kernel that is not a template."""
        self._launch((), *buffers, threads=threads, group_size=group_size)

    def _launch(
        self, arguments: tuple[str, ...], *buffers: Any, threads: Sequence[int], group_size: Sequence[int]
    ) -> None:
        if 0 in threads:
            return
        if max(threads) > MAX_GRID_SIZE:
            raise ValueError(f"{self.function}: the input needs {list(threads)} threads, but an axis ends at 2^32 - 1.")
        device = next(buffer.device for buffer in buffers if isinstance(buffer, torch.Tensor))
        kernel = _kernel(self, arguments, device.type)
        if math.prod(group_size) > kernel.max_threads_per_threadgroup:
            raise RuntimeError(
                f"{self.function}: a threadgroup has {math.prod(group_size)} threads, "
                f"but this GPU has registers for {kernel.max_threads_per_threadgroup}."
            )
        tensors = {i: buffer for i, buffer in enumerate(buffers) if isinstance(buffer, torch.Tensor) and buffer.numel()}
        bound = [_bindable(buffer, device) for buffer in buffers]
        replay.run(replay.Launch(kernel, bound, tensors, threads, group_size))


def simd_group_each(*counts: int) -> dict[str, tuple[int, ...]]:
    """The grid that gives each item a SIMD group: x is the lane, and the other axes are `counts`."""
    return {"threads": (LANES, *counts), "group_size": (LANES, 4, 1)[: 1 + len(counts)]}


def thread_each(*counts: int) -> dict[str, tuple[int, ...]]:
    """The grid that gives each item a thread. Short rows share a threadgroup."""
    width = max(min(counts[0], 256), 1)
    return {"threads": counts, "group_size": (width, 256 // width, 1)[: len(counts)]}


def threadgroup_each(*counts: int, size: int) -> dict[str, tuple[int, ...]]:
    """The grid that gives each item a threadgroup of `size` threads."""
    return {"threads": (counts[0] * size, *counts[1:]), "group_size": (size, 1, 1)[: len(counts)]}


@functools.cache
def _kernel(shader: Shader, arguments: tuple[str, ...], device_type: str) -> Any:
    if device_type == "mps" and os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":
        warnings.warn(
            "PYTORCH_MPS_FAST_MATH is set, so lowbit's kernels may break their bounds and NaN rules.", stacklevel=1
        )
    compile_shader = torch.mps.compile_shader if device_type == "mps" else emulator.compile_shader
    library = compile_shader(with_instances(shader.file, [(shader.function, arguments)]))
    return getattr(library, host_name(shader.function, arguments))


def _bindable(buffer: Any, device: torch.device) -> Any:
    """torch cannot bind None, and an empty MPS tensor has no buffer."""
    if buffer is None or (isinstance(buffer, torch.Tensor) and not buffer.numel()):
        return _placeholder(device)
    return buffer


@functools.cache
def _placeholder(device: torch.device) -> torch.Tensor:
    return torch.empty(16, dtype=torch.uint8, device=device)[:1]
