"""Rotary embeddings: DeepSeek's, and Gemma's with its norm."""

import torch

from lowbit import checks
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, Shader, common_device, simd_group_each, thread_each
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.sources import shader_constant
from lowbit.torch_checks import torch_dtype

_TAIL_ROPE = Shader("rope.metal", "tail_rope", FLOATS, FLOATS)
_RMSNORM_ROPE = Shader("rope.metal", "rmsnorm_rope", FLOATS, FLOATS)
_HEADS_PER_THREAD = shader_constant("rope.metal", "HEADS_PER_THREAD")


def tail_rope(
    x: torch.Tensor,
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    inverse: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Rotate adjacent channels at the end of each head. Non-finite inputs give zeros."""
    checks.tail_rope(x, positions, frequencies, out_dtype)
    common_device("tail_rope", x=x, positions=positions, frequencies=frequencies)
    batch, seq, heads, dim = x.shape
    out, shape = _result_and_shape(x, positions, frequencies, out_dtype)
    grid = thread_each(dim - len(frequencies), cdiv(heads, _HEADS_PER_THREAD), batch * seq)
    _TAIL_ROPE[x.dtype, out.dtype](x, positions, frequencies.contiguous(), out, shape, -1.0 if inverse else 1.0, **grid)
    return out


def rmsnorm_rope(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Normalise each head of `x [batch, seq, heads, dim]` unless `weight` is None, scale it, and rotate it."""
    checks.rmsnorm_rope(x, weight, positions, frequencies, eps, weight_offset, scale, out_dtype)
    common_device("rmsnorm_rope", x=x, weight=weight, positions=positions, frequencies=frequencies)
    batch, seq, heads, _ = x.shape
    out, shape = _result_and_shape(x, positions, frequencies, out_dtype)
    norm = weight, operand(weight), [float(eps), float(weight_offset), float(scale)]
    grid = simd_group_each(heads, batch * seq)
    _RMSNORM_ROPE[x.dtype, out.dtype](x, positions, frequencies.contiguous(), out, shape, *norm, **grid)
    return out


def _result_and_shape(
    x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, out_dtype: torch.dtype | None
) -> tuple[torch.Tensor, list[int]]:
    out = x.new_empty(x.shape, dtype=x.dtype if out_dtype is None else torch_dtype(out_dtype))
    return out, [*x.shape[1:], len(frequencies), *x.stride(), *operand(positions.expand(x.shape[:2]))]
