"""Runs unmodified Metal compute shaders on CPU tensors, with the calling convention of `torch.mps.compile_shader`."""

from lowbit.metal_kernels.emulator.dispatch import ShaderFault, counting
from lowbit.metal_kernels.emulator.library import Kernel, Library, compile_shader

__all__ = ["Kernel", "Library", "ShaderFault", "compile_shader", "counting"]
