"""Mixture-of-experts routing."""

import torch

from lowbit import checks, torch_checks
from lowbit.metal_kernels.launch import FLOATS, Shader, common_device, simd_group_each
from lowbit.torch_matrices import as_matrix, copy_back

_SPARSE = Shader("softmax_topk.metal", "softmax_topk", FLOATS)
_DENSE = Shader("softmax_topk.metal", "softmax_topk_dense", FLOATS)


def softmax_topk(
    logits: torch.Tensor, k: int, *, ties: str = "last", renormalize: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 weights and int32 indices of each row's `k` best experts, best first."""
    checks.softmax_topk(logits, k, ties)
    common_device("softmax_topk", logits=logits)
    weights = logits.new_empty((*logits.shape[:-1], k), dtype=torch.float32)
    indices = torch.empty_like(weights, dtype=torch.int32)
    rows = as_matrix(logits)
    _SPARSE[logits.dtype](rows, _shape(rows, k, ties, renormalize), weights, indices, **simd_group_each(len(rows)))
    return weights, indices


def softmax_topk_dense(
    logits: torch.Tensor, k: int, *, ties: str = "last", renormalize: bool = True, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The weights of `softmax_topk` scattered into zeros, in the shape and dtype of `logits`, which may be `out`."""
    checks.softmax_topk_dense(logits, k, ties, out)
    common_device("softmax_topk_dense", logits=logits, out=out)
    if out is None:
        out = logits.new_empty(logits.shape)
    else:
        in_place = out.data_ptr() == logits.data_ptr() and out.stride() == logits.stride()
        torch_checks.writable("softmax_topk_dense", out, logits=None if in_place else logits)
    rows, weights = as_matrix(logits), as_matrix(out)
    shape = _shape(rows, k, ties, renormalize)
    _DENSE[logits.dtype](rows, shape, weights, weights.stride(), **simd_group_each(len(rows)))
    copy_back(out, weights)
    return out


def _shape(rows: torch.Tensor, k: int, ties: str, renormalize: bool) -> list[int]:
    return [rows.shape[1], int(k), ties == "last", bool(renormalize), *rows.stride()]
