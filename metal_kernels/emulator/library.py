"""Compiled shaders, called as torch calls them in torch/csrc/mps/Module.cpp."""

import ctypes
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch

from lowbit.metal_kernels.emulator import limits
from lowbit.metal_kernels.emulator.dispatch import ShaderFault, dispatch
from lowbit.metal_kernels.emulator.program import Program
from lowbit.metal_kernels.emulator.signature import Signature

Argument: TypeAlias = torch.Tensor | int | float | Sequence[int] | Sequence[float]
Size: TypeAlias = int | Sequence[int]

_CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int16": torch.int16,
    "int8": torch.int8,
    "uint8": torch.uint8,
}


class Kernel:
    """One kernel of a `Library`."""

    max_threads_per_threadgroup = limits.MAX_THREADS
    thread_execution_width = limits.SIMD_WIDTH

    def __init__(self, binary: ctypes.PyDLL, name: str, signature: Signature, program: Program) -> None:
        self._binary, self._name, self._signature, self._program = binary, name, signature, program

    def __call__(
        self,
        *arguments: Argument,
        threads: Size | None = None,
        group_size: Size | None = None,
        arg_casts: str | dict[int, str] | None = None,
        threadgroup_memory: Sequence[int] = (),
    ) -> None:
        """Runs the kernel, with argument `i` in `buffer(i)`.

        Args:
            arguments: CPU tensors, ints (bound as int64), floats (as float32), or lists of either.
            threads: The grid in threads, not groups. By default, the first tensor's element count.
            group_size: As many sizes as `threads` has. By default, as many threads as fit along x.
            arg_casts: Another type for the arguments that are not tensors: for all of them, or by index.
            threadgroup_memory: The bytes of each `[[threadgroup(i)]]` argument. torch has no such option.
        """
        if len(arguments) > limits.MAX_BUFFERS:
            raise ShaderFault(f"{self._name}: limit: {len(arguments)} buffers, of {limits.MAX_BUFFERS} at most")
        if missing := [index for index in self._signature.buffers if index >= len(arguments)]:
            raise TypeError(f"{self._name}: there is no argument for buffer({missing[0]}).")
        if missing := [index for index in self._signature.threadgroup_arguments if index >= len(threadgroup_memory)]:
            raise TypeError(
                f"{self._name}: threadgroup_memory has no length for threadgroup({missing[0]}). "
                "torch cannot set one, so a shader for torch must declare its arrays in the kernel."
            )
        if len(threadgroup_memory) > limits.MAX_BUFFERS or not all(0 <= size < 2**31 for size in threadgroup_memory):
            raise ValueError(f"{self._name}: threadgroup_memory is {threadgroup_memory}, but must list sizes in bytes.")
        casts = arg_casts if isinstance(arg_casts, dict) else dict.fromkeys(range(len(arguments)), arg_casts)
        tensors = [self._bind(index, argument, casts.get(index)) for index, argument in enumerate(arguments)]
        if threads is None:
            threads = next((argument.numel() for argument in arguments if isinstance(argument, torch.Tensor)), ())
        grid, group = self._sizes(threads, group_size)
        dispatch(
            self._binary, self._program, self._name, tensors, self._signature.buffers, grid, group, threadgroup_memory
        )

    def _bind(self, index: int, argument: Argument, cast: str | None) -> torch.Tensor:
        """The memory that torch would bind."""
        where = f"{self._name}: argument {index}"
        if isinstance(argument, torch.Tensor):
            if argument.device.type != "cpu":
                raise ValueError(f"{where} is on {argument.device}, but the emulator takes CPU tensors.")
            if argument.dtype == torch.float64 and argument.dim():
                raise TypeError(f"{where} is a float64 tensor, which MPS does not have.")
            return argument.float() if argument.dtype == torch.float64 else argument
        values = argument if isinstance(argument, list | tuple) else [argument]
        integers = bool(values) and isinstance(values[0], int)
        if not values or not all(isinstance(value, int if integers else int | float) for value in values):
            raise TypeError(f"{where} is {argument!r}, but must be a tensor, an int, a float, or a list of one kind.")
        if cast and cast not in _CASTS:
            raise ValueError(f"{where} is cast to {cast!r}, but a cast must be one of {', '.join(_CASTS)}.")
        packed = torch.tensor(values, dtype=torch.int64 if integers else torch.float32, device="cpu")
        packed = packed.to(_CASTS[cast]) if cast else packed
        if packed.nbytes > limits.MAX_INLINE_BYTES:
            raise ShaderFault(
                f"{self._name}: limit: a list of {packed.nbytes} bytes, of {limits.MAX_INLINE_BYTES} at most"
            )
        return packed

    def _sizes(self, threads: Size, group_size: Size | None) -> tuple[list[int], list[int]]:
        grid = [threads] if isinstance(threads, int) else list(threads)
        if group_size is None:
            group_size = [min(size, limits.MAX_THREADS) if axis == 0 else 1 for axis, size in enumerate(grid)]
        group = [group_size] if isinstance(group_size, int) else list(group_size)
        if not 1 <= len(grid) == len(group) <= 3 or min(grid + group) < 1:
            raise ValueError(
                f"{self._name}: threads is {grid} and group_size is {group}, "
                "but they must have the same number of sizes, 1 to 3, all positive."
            )
        if max(grid) > limits.MAX_GRID_SIZE:
            raise ShaderFault(f"{self._name}: limit: a grid of {grid} threads, but positions have 32 bits")
        if math.prod(group) > limits.MAX_THREADS:
            raise ShaderFault(f"{self._name}: limit: a threadgroup of {group} threads, of {limits.MAX_THREADS} at most")
        return grid, group


class Library:
    """The kernels of one source, as attributes."""

    def __init__(self, kernels: dict[str, Kernel]) -> None:
        vars(self).update(kernels)

    def __dir__(self) -> list[str]:
        return list(vars(self))

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(f"The library has no kernel {name!r}. It has: {', '.join(dir(self)) or 'none'}.")


def compile_shader(
    source: str,
    *,
    language: str = "3.1",
    include: Sequence[str | os.PathLike[str]] = (),
    constants: Mapping[str, float] | None = None,
    kernels: Collection[str] | None = None,
    strict: bool = True,
    time_limit: float = 60.0,
) -> Library:
    """Compiles Metal source, or takes it from the cache. Raises SyntaxError, as torch does, when it is not valid.

    With the defaults, a shader is held to what torch accepts on macOS 14.

    Args:
        source: The shader's text. To compile a file, `#include` it.
        language: The version of Metal: "3.1", "3.2" or "4.0".
        include: The folders in which `#include` looks.
        constants: The values of function constants, by name.
        kernels: The host names of the kernels to compile. By default, all.
        strict: If false, races, uninitialised threadgroup memory, misalignment, an index past the end of an array
            member and a return before a barrier are not faults, and a SIMD group uses threadgroup memory in lockstep.
        time_limit: A threadgroup that runs for more seconds of CPU time is taken to be stuck, and stopped.
    """
    for name, value in (("include", include), ("kernels", kernels)):
        if isinstance(value, str | os.PathLike):
            raise TypeError(f"compile_shader: {name} is {value!r}, but must be a list.")
    folders = [Path(folder).absolute() for folder in include]
    program = Program(source, language, folders, dict(constants or {}), strict, time_limit)
    binary, signatures = program.load(kernels)
    return Library({name: Kernel(binary, name, signature, program) for name, signature in signatures.items()})
