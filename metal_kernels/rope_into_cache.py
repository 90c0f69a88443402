"""All that lies between the Q, K and V projections and attention: `rmsnorm_rope` twice, and a copy into the cache."""

import torch

from lowbit import ops
from lowbit.metal_kernels.launch import FLOATS, Shader, thread_each
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.replay import replayable, scratch

_WRITE_CACHE = Shader("rope_into_cache.metal", "write_cache", FLOATS)


@ops.rope_into_cache.implement("metal")
@replayable
def rope_into_cache(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    scale: float,
) -> None:
    batch, seq, kv_heads, dim = k.shape
    rmsnorm_rope, new_k = ops.rmsnorm_rope.implementations["metal"], scratch(k.shape, k.dtype, k.device)
    for result, x, weight in ((out, q, q_weight), (new_k, k, k_weight)):
        rmsnorm_rope(result, x, weight, positions, frequencies, eps, weight_offset, scale, None)
    tensors = new_k, v, keys, values
    strides = [stride for tensor in tensors for stride in tensor.stride()]
    shape = [seq, keys.shape[1], *strides, *operand(slots.expand(batch, seq))]
    _WRITE_CACHE[k.dtype](*tensors, slots, shape, **thread_each(dim, kv_heads, batch * seq))
