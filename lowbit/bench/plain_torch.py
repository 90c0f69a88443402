"""The ops as a user would write them in torch, over dense weights and a dense cache, with their default options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lowbit.tensor import QuantizedTensor

EPS = 1e-6


def linear(x: Tensor, w: Tensor, **_: Any) -> Tensor:
    return functional.linear(x, w)


def joint_linear(x: Tensor, weights: Sequence[Tensor], **_: Any) -> list[Tensor]:
    return [functional.linear(x, w) for w in weights]


def expert_linear(x: Tensor, w: Tensor, experts: Tensor) -> Tensor:
    by_expert, order = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(by_expert, torch.arange(len(w), device=x.device), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    products = torch._grouped_mm(x.index_select(0, order // experts.shape[1]), w.mT, ends)
    return products.index_select(0, places).unflatten(0, experts.shape)


def dequantize(w: QuantizedTensor, out_dtype: torch.dtype) -> Tensor:
    """From q8_0, whose blocks are a float16 scale and 32 bytes."""
    blocks = w.arrays["data"].view(-1, 34)
    scales, codes = blocks[:, :2].view(torch.float16), blocks[:, 2:].view(torch.int8)
    return (scales.float() * codes).to(out_dtype).view(w.shape)


def quantize(x: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """To the codes and scales of q8_0, which it leaves apart."""
    blocks = x.view(-1, 32).float()
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return (blocks / scales).round().to(torch.int8), scales.half()


def attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    """For one query."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)


def merge_attention(partials: Sequence[Sequence[Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    outs, max_logits, exp_sums = (torch.stack(field) for field in zip(*partials))
    max_logit = max_logits.amax(0)
    weights = exp_sums * (max_logits - max_logit).exp()
    exp_sum = weights.sum(0)
    return ((weights / exp_sum)[..., None] * outs).sum(0), max_logit, exp_sum


def write_pages(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, **_: Any) -> None:
    keys[:, slots[0]], values[:, slots[0]] = k, v


def read_pages(pool: Tensor, table: Tensor, **_: Any) -> Tensor:
    return pool[table].flatten(1, 2)


def softmax_topk(logits: Tensor, k: int, **_: Any) -> tuple[Tensor, Tensor]:
    weights, indices = logits.float().softmax(dim=-1).topk(k)
    return weights / weights.sum(dim=-1, keepdim=True), indices


def softmax_topk_dense(logits: Tensor, k: int, **_: Any) -> Tensor:
    weights, indices = softmax_topk(logits, k)
    return torch.zeros_like(logits).scatter_(-1, indices, weights.to(logits.dtype))


def add_rmsnorm(x: Tensor, update: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, torch.rms_norm(total, weight.shape, weight, EPS)


def gated_activation(gate: Tensor, up: Tensor, **_: Any) -> Tensor:
    return functional.silu(gate) * up


def tail_rope(x: Tensor, positions: Tensor, frequencies: Tensor, **_: Any) -> Tensor:
    copied, tail = x.tensor_split([x.shape[-1] - 2 * len(frequencies)], dim=-1)
    rotated = _rotate(tail[..., 0::2].float(), tail[..., 1::2].float(), positions, frequencies)
    return torch.cat([copied, torch.stack(rotated, dim=-1).flatten(-2).to(x.dtype)], dim=-1)


def rmsnorm_rope(x: Tensor, weight: Tensor, positions: Tensor, frequencies: Tensor, **_: Any) -> Tensor:
    normed, pairs = torch.rms_norm(x.float(), weight.shape, weight.float(), EPS), len(frequencies)
    re, im, rest = normed.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([*_rotate(re, im, positions, frequencies), rest], dim=-1).to(x.dtype)


def rope_into_cache(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, **rope: Any
) -> Tensor:
    sequences = torch.arange(len(q), device=q.device)[:, None]
    keys[sequences, slots], values[sequences, slots] = rmsnorm_rope(k, rope["k_weight"], **rope), v
    return rmsnorm_rope(q, rope["q_weight"], **rope)


def _rotate(re: Tensor, im: Tensor, positions: Tensor, frequencies: Tensor) -> list[Tensor]:
    angle = positions.float()[..., None, None] * frequencies
    return [re * angle.cos() - im * angle.sin(), re * angle.sin() + im * angle.cos()]
