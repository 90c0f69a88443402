"""`softmax_topk` and `softmax_topk_dense`."""

import numpy as np


def softmax_topk(
    logits: np.ndarray, k: int, ties: str = "last", renormalize: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    x = logits.astype(np.float32)
    rank = _rank(x)
    order = np.argsort(rank, kind="stable")[..., ::-1] if ties == "last" else np.argsort(-rank, kind="stable")
    indices = order[..., :k]
    terms = np.exp(x - x.max(axis=-1, keepdims=True))
    chosen = np.take_along_axis(terms, indices, axis=-1)
    total = np.sum(chosen if renormalize else terms, axis=-1, keepdims=True)
    return chosen / total, indices.astype(np.int32)


def softmax_topk_dense(
    logits: np.ndarray, k: int, ties: str = "last", renormalize: bool = True, out: np.ndarray | None = None
) -> np.ndarray:
    out = np.zeros_like(logits) if out is None else out
    weights, indices = softmax_topk(logits, k, ties, renormalize)
    out[...] = 0
    np.put_along_axis(out, indices, weights.astype(out.dtype), axis=-1)
    return out


def _rank(x: np.ndarray) -> np.ndarray:
    bits = x.view(np.int32)
    magnitude = bits & 0x7FFFFFFF
    return np.where(np.isnan(x), 0x7FFFFFFF, np.where(bits < 0, -magnitude, magnitude))
