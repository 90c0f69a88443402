"""Turns lowbit's call into the usual one: heads ahead of the sequence, and a boolean mask."""

from collections.abc import Callable

import torch

from lowbit.conformance import Unsupported


def with_mask(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`attend` takes (q, k, v, seen, scale, soft_cap), where `seen` is [batch, 1, q_len, kv_len]."""

    def attention(q, k, v, first=None, last=None, scale=None, soft_cap=None):
        if q.dtype != k.dtype:
            raise Unsupported("q and the cache differ in dtype")
        if 0 in (q.numel(), v.numel()):
            raise Unsupported("an empty dimension")
        (batch, q_len, *_), kv_len = q.shape, k.shape[1]
        ends = 0 if first is None else first, torch.arange(kv_len - q_len, kv_len) if last is None else last
        first, last = (torch.as_tensor(end).long().to(q.device).expand(batch, q_len)[:, None, :, None] for end in ends)
        key = torch.arange(kv_len, device=q.device)
        seen = (first <= key) & (key <= last)
        return attend(*(x.transpose(1, 2) for x in (q, k, v)), seen, scale, soft_cap).transpose(1, 2)

    return attention
