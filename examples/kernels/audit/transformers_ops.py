"""transformers' DeepSeek-V4 RoPE, Gemma 3 norm and RoPE, and OLMoE router, on the CPU."""

from types import SimpleNamespace
from unittest import mock

import torch
from transformers import DeepseekV4Config, Gemma3TextConfig
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.gemma3 import modeling_gemma3 as gemma
from transformers.models.olmoe import modeling_olmoe as olmoe

from lowbit.conformance import Unsupported

DEVICE = "cpu"


@torch.no_grad()
def tail_rope(x, positions, frequencies, inverse=False, out_dtype=None):
    rotary = deepseek.DeepseekV4RotaryEmbedding(DeepseekV4Config())
    cos, sin = _cos_and_sin(rotary, "main", x, positions, frequencies, out_dtype)
    return deepseek.apply_rotary_pos_emb(x, cos, -sin if inverse else sin, unsqueeze_dim=2)


@torch.no_grad()
def rmsnorm_rope(x, weight, positions, frequencies, eps=1e-6, weight_offset=0.0, scale=1.0, out_dtype=None):
    rotary = gemma.Gemma3RotaryEmbedding(Gemma3TextConfig())
    cos, sin = _cos_and_sin(rotary, "full_attention", x, positions, frequencies, out_dtype)
    if weight is not None:
        if weight_offset != 1:
            raise Unsupported("a weight that is not an offset from 1")
        norm = gemma.Gemma3RMSNorm(x.shape[-1], eps)
        norm.weight.data = weight
        x = norm(x)
    turned, rest = (x * scale).tensor_split([2 * len(frequencies)], dim=-1)
    return torch.cat([gemma.apply_rotary_pos_emb(turned, turned, cos, sin, unsqueeze_dim=2)[0], rest], dim=-1)


@torch.no_grad()
def softmax_topk_dense(logits, k, ties="last", renormalize=True):
    experts = logits.shape[-1]
    config = SimpleNamespace(
        num_experts_per_tok=k, num_experts=experts, norm_topk_prob=renormalize, hidden_size=experts
    )
    # The router makes its own logits by a matmul, which even as an identity would spread a NaN or an Inf.
    with mock.patch.object(olmoe.F, "linear", lambda hidden, _: hidden):
        _, weights, indices = olmoe.OlmoeTopKRouter(config)(logits)
    return weights.new_zeros(len(weights), experts).scatter(1, indices, weights).view(logits.shape)


def _cos_and_sin(rotary, layer_type, x, positions, frequencies, out_dtype):
    if out_dtype not in (None, x.dtype):
        raise Unsupported("an output of another dtype")
    setattr(rotary, f"{layer_type}_inv_freq", frequencies)
    return rotary(x, positions.expand(x.shape[:2]), layer_type)
