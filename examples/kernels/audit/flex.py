"""FlexAttention without `torch.compile`, on the CPU."""

import torch
from attention_adapter import with_mask
from torch.nn.attention.flex_attention import flex_attention

DEVICE = "cpu"


@with_mask
def attention(q, k, v, seen, scale, soft_cap):
    def modify(score, batch, head, query, key):
        capped = soft_cap * torch.tanh(score / soft_cap) if soft_cap else score
        return torch.where(seen[batch, 0, query, key], capped, -torch.inf)

    torch.compiler.reset()  # it traces `modify` even when it does not compile, and refuses to do so many times
    return flex_attention(q, k, v, modify, scale=scale, enable_gqa=True)
