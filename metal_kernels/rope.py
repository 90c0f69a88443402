"""Rotary embeddings: DeepSeek's, and Gemma's with its norm."""

import torch

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, Shader, simd_group_each, thread_each
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.replay import replayable
from lowbit.metal_kernels.sources import shader_constant

_TAIL_ROPE = Shader("rope.metal", "tail_rope", FLOATS, FLOATS)
_RMSNORM_ROPE = Shader("rope.metal", "rmsnorm_rope", FLOATS, FLOATS)
_HEADS_PER_THREAD = shader_constant("rope.metal", "HEADS_PER_THREAD")


@ops.tail_rope.implement("metal")
@replayable
def tail_rope(
    out: torch.Tensor,
    x: torch.Tensor,
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    inverse: bool,
    out_dtype: str | None,
) -> None:
    batch, seq, heads, dim = x.shape
    shape = _shape(x, positions, frequencies)
    grid = thread_each(dim - len(frequencies), cdiv(heads, _HEADS_PER_THREAD), batch * seq)
    _TAIL_ROPE[x.dtype, out.dtype](x, positions, frequencies.contiguous(), out, shape, -1.0 if inverse else 1.0, **grid)


@ops.rmsnorm_rope.implement("metal")
@replayable
def rmsnorm_rope(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    eps: float,
    weight_offset: float,
    scale: float,
    out_dtype: str | None,
) -> None:
    batch, seq, heads, _ = x.shape
    shape = _shape(x, positions, frequencies)
    norm = weight, operand(weight), [eps, weight_offset, scale]
    grid = simd_group_each(heads, batch * seq)
    _RMSNORM_ROPE[x.dtype, out.dtype](x, positions, frequencies.contiguous(), out, shape, *norm, **grid)


def _shape(x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor) -> list[int]:
    return [*x.shape[1:], len(frequencies), *x.stride(), *operand(positions.expand(x.shape[:2]))]
