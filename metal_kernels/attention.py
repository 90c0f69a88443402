"""Flash attention, and its partial results over some of the keys."""

from typing import TypeAlias

import torch

from lowbit import checks
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, LANES, Shader, common_device, threadgroup_each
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


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    first: Bound | None = None,
    last: Bound | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """Each query attends to the keys `first ≤ j ≤ last`: by default causal, aligned to the end of the keys."""
    checks.attention(q, k, v, first, last, scale, soft_cap)
    return _attend("attention", q, k, v, first, last, scale, soft_cap, q.dtype)[0]


def attention_partial(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    first: Bound | None = None,
    last: Bound,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Partial:
    """`attention` as float32 `(out, max_logit, exp_sum)`, for `merge_attention`."""
    checks.attention_partial(q, k, v, first, last, scale, soft_cap)
    return _attend("attention_partial", q, k, v, first, last, scale, soft_cap, torch.float32)


def _attend(
    op: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    first: Bound | None,
    last: Bound | None,
    scale: float | None,
    soft_cap: float | None,
    out_dtype: torch.dtype,
) -> Partial:
    common_device(op, q=q, k=k, v=v, first=first, last=last)
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, v_dim) = q.shape, v.shape
    out = q.new_empty((batch, q_len, heads, v_dim), dtype=out_dtype)
    max_logit, exp_sum = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    if not max_logit.numel():
        return out, max_logit, exp_sum

    def describe(bound: Bound) -> list[int]:
        if isinstance(bound, torch.Tensor):
            return operand(bound.expand(batch, q_len))
        return counting(min(max(int(bound), -1), kv_len))

    shape = [q_len, kv_len, heads, heads // kv_heads, dim, v_dim, ELEMENT_TYPES.index(q.dtype)]
    shape += [*q.stride(), *k.stride(), *v.stride(), *describe(0 if first is None else first)]
    shape += counting(kv_len - q_len, column_step=1) if last is None else describe(last)
    numbers = [float(dim**-0.5 if scale is None else scale), float(soft_cap or 0)]
    bounds = (bound if isinstance(bound, torch.Tensor) else None for bound in (first, last))
    buffers = (q, k, v, *bounds, out, max_logit, exp_sum, shape, numbers)

    if q_len <= _MOST_VECTOR_QUERIES:
        splits = min(max(kv_len // _KEYS_PER_SPLIT, 1), _MAX_SPLITS)
        _VECTOR[k.dtype, out_dtype](*buffers, **threadgroup_each(heads, q_len, batch, size=splits * LANES))
    else:
        slabs, tiles = max(cdiv(v_dim, _SLAB), 1), cdiv(q_len * heads // kv_heads, _TILE)
        _TILED[k.dtype, out_dtype](
            *buffers, slabs, **threadgroup_each(slabs * tiles, kv_heads, batch, size=_TILE_THREADS)
        )
    return out, max_logit, exp_sum
