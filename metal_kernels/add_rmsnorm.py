"""A residual connection, and the norm that follows it."""

import torch

from lowbit import ops
from lowbit.metal_kernels.launch import FLOATS, Shader, threadgroup_each
from lowbit.metal_kernels.matrices import as_matrix
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.replay import replayable
from lowbit.metal_kernels.sources import shader_constant

_ADD_RMSNORM = Shader("add_rmsnorm.metal", "add_rmsnorm", FLOATS)
_ROW_THREADS = shader_constant("add_rmsnorm.metal", "ROW_THREADS")


@ops.add_rmsnorm.implement("metal")
@replayable
def add_rmsnorm(
    results: tuple[torch.Tensor, torch.Tensor],
    x: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    weight_offset: float,
) -> None:
    if not x.numel():
        return
    x, update = as_matrix(x), None if update is None else as_matrix(update)
    shape = [x.shape[1], *operand(x), *operand(update), *operand(weight)]
    grid = threadgroup_each(1, len(x), size=_ROW_THREADS)
    _ADD_RMSNORM[x.dtype](x, update, weight, *results, shape, eps, weight_offset, **grid)
