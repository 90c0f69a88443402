"""Flash attention, and its partial results over some of the keys."""

from typing import Any, TypeAlias

import torch

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, LANES, Shader, threadgroup_each
from lowbit.metal_kernels.operands import ELEMENT_TYPES, counting, operand
from lowbit.metal_kernels.sources import shader_constant

Bound: TypeAlias = torch.Tensor | int
Partial: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_VECTOR = Shader("attention.metal", "attention_vector", FLOATS, FLOATS)
_TILED = Shader("attention.metal", "attention_tiled", FLOATS, FLOATS)

_MAX_SPLITS = shader_constant("attention.metal", "MAX_SPLITS")
_SLAB = shader_constant("attention.metal", "SLAB")
_TILE = shader_constant("tiles.h", "TILE")
_TILE_THREADS = shader_constant("tiles.h", "TILE_THREADS")
# Neither has been tuned on a GPU.
_MOST_VECTOR_QUERIES = 8
_KEYS_PER_SPLIT = 64


@ops.attention.implement("metal")
def attention(out: torch.Tensor, q: torch.Tensor, *arguments: Any) -> None:
    max_logit, exp_sum = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    _attend((out, max_logit, exp_sum), q, *arguments)


@ops.attention_partial.implement("metal")
def attention_partial(partial: Partial, *arguments: Any) -> None:
    _attend(partial, *arguments)


def _attend(
    partial: Partial,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    first: Bound | None,
    last: Bound | None,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, v_dim) = q.shape, v.shape
    out, max_logit, exp_sum = partial
    if not max_logit.numel():
        return

    def describe(bound: Bound) -> list[int]:
        if isinstance(bound, torch.Tensor):
            return operand(bound.expand(batch, q_len))
        return counting(min(max(bound, -1), kv_len))

    shape = [q_len, kv_len, heads, heads // kv_heads, dim, v_dim, ELEMENT_TYPES.index(q.dtype)]
    shape += [*q.stride(), *k.stride(), *v.stride(), *describe(0 if first is None else first)]
    shape += counting(kv_len - q_len, column_step=1) if last is None else describe(last)
    numbers = [dim**-0.5 if scale is None else scale, soft_cap or 0.0]
    bounds = (bound if isinstance(bound, torch.Tensor) else None for bound in (first, last))
    buffers = (q, k, v, *bounds, out, max_logit, exp_sum, shape, numbers)

    if q_len <= _MOST_VECTOR_QUERIES:
        splits = min(max(kv_len // _KEYS_PER_SPLIT, 1), _MAX_SPLITS)
        _VECTOR[k.dtype, out.dtype](*buffers, **threadgroup_each(heads, q_len, batch, size=splits * LANES))
    else:
        slabs, tiles = max(cdiv(v_dim, _SLAB), 1), cdiv(q_len * heads // kv_heads, _TILE)
        _TILED[k.dtype, out.dtype](
            *buffers, slabs, **threadgroup_each(slabs * tiles, kv_heads, batch, size=_TILE_THREADS)
        )
