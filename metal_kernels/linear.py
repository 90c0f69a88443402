"""Products with packed weights: one matrix, or each token's experts."""

import torch

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, Shader, simd_group_each, threadgroup_each
from lowbit.metal_kernels.matrices import as_matrix, copy_back
from lowbit.metal_kernels.operands import counting, operand
from lowbit.metal_kernels.sources import shader_constant
from lowbit.metal_kernels.weights import DECODERS, weight_buffers
from lowbit.tensor import QuantizedTensor

_GEMV = Shader("linear.metal", "gemv", DECODERS, FLOATS)
_GEMM = Shader("linear.metal", "gemm", DECODERS, FLOATS)
_GROUP_SLOTS = Shader("group_slots.metal", "group_slots")

_GEMV_SLOTS = shader_constant("linear.metal", "GEMV_SLOTS")
_TILE = shader_constant("tiles.h", "TILE")
_TILE_THREADS = shader_constant("tiles.h", "TILE_THREADS")
_GEMM_COLUMNS = shader_constant("linear.metal", "GEMM_COLUMNS")
# With fewer rows to an expert, a tile would be mostly padding. This has not been tuned on a GPU.
_MOST_GEMV_ROWS = 16


@ops.linear.implement("metal")
def linear(out: torch.Tensor, x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None) -> None:
    y = as_matrix(out)
    _multiply(as_matrix(x), w, bias, None, y)
    copy_back(out, y)


@ops.expert_linear.implement("metal")
def expert_linear(out: torch.Tensor, x: torch.Tensor, w: QuantizedTensor, experts: torch.Tensor) -> None:
    _multiply(as_matrix(x), w, None, experts.reshape(-1), as_matrix(out))


def _multiply(
    x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None, experts: torch.Tensor | None, y: torch.Tensor
) -> None:
    """Fills each row of `y`, a slot. Without `experts`, `w` is a stack of one expert, which every slot takes."""
    if not y.numel():
        return
    x = x if x.stride(1) == 1 else x.contiguous()
    (slots, n), k = y.shape, x.shape[1]
    n_experts = 1 if experts is None else w.shape[0]
    inputs = (*weight_buffers(w), x, bias)
    shape = [slots, n, k, n_experts, slots // len(x), x.stride(0), *y.stride(), *operand(bias)]

    if slots <= _MOST_GEMV_ROWS * n_experts:
        batch = _GEMV_SLOTS if experts is None else 1
        grid = simd_group_each(n, cdiv(slots, batch))
        _GEMV[w.format, x.dtype](*inputs, experts, y, shape + operand(experts), batch, **grid)
        return
    if experts is None:
        tile_experts, tile_slots, tiles, order = None, None, cdiv(slots, _TILE), counting(0, _TILE, 1)
    else:
        tile_experts, tile_slots = _group_slots(experts, n_experts)
        tiles, order = len(tile_slots), operand(tile_slots)
    grid = threadgroup_each(cdiv(n, _GEMM_COLUMNS), tiles, size=_TILE_THREADS)
    _GEMM[w.format, x.dtype](*inputs, tile_experts, y, shape + operand(tile_experts), tile_slots, order, **grid)


def _group_slots(experts: torch.Tensor, n_experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The expert of each tile, and its slots."""
    tiles = len(experts) // _TILE + n_experts + 1
    tile_experts = torch.empty(tiles, dtype=torch.int64, device=experts.device)
    tile_slots = tile_experts.new_empty(tiles, _TILE)
    routing = [len(experts), n_experts, *operand(experts)]
    _GROUP_SLOTS(experts, tile_experts, tile_slots, routing, **simd_group_each(n_experts + 1))
    return tile_experts, tile_slots
