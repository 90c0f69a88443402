"""`attention` and `attention_partial` by an online softmax, and `merge_attention`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

TILE = 64

Partial = tuple[np.ndarray, np.ndarray, np.ndarray]


def attention(q: np.ndarray, **arguments: Any) -> np.ndarray:
    return attention_partial(q, **arguments)[0].astype(q.dtype)


def attention_partial(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    first: Any = None,
    last: Any = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> Partial:
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, v_dim) = q.shape, v.shape
    scale = dim**-0.5 if scale is None else scale
    ends = 0 if first is None else first, np.arange(q_len) + kv_len - q_len if last is None else last
    first, last = (np.broadcast_to(np.asarray(end, np.int64), (batch, q_len))[:, None, :, None] for end in ends)
    kv_head = np.arange(heads) * kv_heads // max(heads, 1)
    queries, keys, values = (x.astype(np.float32).swapaxes(1, 2) for x in (q, k[:, :, kv_head], v[:, :, kv_head]))

    top = np.full((batch, heads, q_len, 1), -np.inf, np.float32)
    total, sums = np.zeros_like(top), np.zeros((batch, heads, q_len, v_dim), np.float32)
    for start in range(0, kv_len, TILE):
        key = np.arange(start, min(start + TILE, kv_len))
        seen = (first <= key) & (key <= last)
        logits = scale * (queries @ keys[:, :, key].mT)
        if soft_cap:
            logits = soft_cap * np.tanh(logits / soft_cap)
        logits = np.where(seen, logits, -np.inf)
        new_top = np.maximum(top, logits.max(axis=-1, keepdims=True))
        shift = np.where(new_top == -np.inf, 0, new_top)
        p, fade = np.exp(logits - shift), np.exp(top - shift)
        top, total = new_top, total * fade + p.sum(axis=-1, keepdims=True)
        sums = sums * fade + _weighted(p, values[:, :, key], seen)
    out = sums / np.where(total == 0, 1, total)
    return out.swapaxes(1, 2), top[..., 0].mT, total[..., 0].mT


def merge_attention(partials: Sequence[Partial]) -> Partial:
    outs, max_logits, exp_sums = (np.stack(field) for field in zip(*partials))
    max_logit = max_logits.max(axis=0)
    weights = exp_sums * np.exp(max_logits - np.where(max_logit == -np.inf, 0, max_logit))
    exp_sum = weights.sum(axis=0)
    shares = weights / np.where(exp_sum == 0, 1, exp_sum)
    return np.sum(shares[..., None] * outs, axis=0), max_logit, exp_sum


def _weighted(p: np.ndarray, tile: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """p·V, in which a value that is not finite reaches only the queries that see its key."""
    bad = ~np.isfinite(tile)
    return np.where(seen.astype(np.float32) @ bad > 0, np.nan, p @ np.where(bad, 0, tile))
