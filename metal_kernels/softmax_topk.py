"""Mixture-of-experts routing."""

import torch

from lowbit import ops
from lowbit.metal_kernels.launch import FLOATS, Shader, simd_group_each
from lowbit.metal_kernels.matrices import as_matrix, copy_back
from lowbit.metal_kernels.replay import replayable

_SPARSE = Shader("softmax_topk.metal", "softmax_topk", FLOATS)
_DENSE = Shader("softmax_topk.metal", "softmax_topk_dense", FLOATS)


@ops.softmax_topk.implement("metal")
@replayable
def softmax_topk(results: tuple[torch.Tensor, ...], logits: torch.Tensor, k: int, ties: str, renormalize: bool) -> None:
    rows = as_matrix(logits)
    _SPARSE[logits.dtype](rows, _shape(rows, k, ties, renormalize), *results, **simd_group_each(len(rows)))


@ops.softmax_topk_dense.implement("metal")
@replayable
def softmax_topk_dense(out: torch.Tensor, logits: torch.Tensor, k: int, ties: str, renormalize: bool) -> None:
    rows, weights = as_matrix(logits), as_matrix(out)
    shape = _shape(rows, k, ties, renormalize)
    _DENSE[logits.dtype](rows, shape, weights, weights.stride(), **simd_group_each(len(rows)))
    copy_back(out, weights)


def _shape(rows: torch.Tensor, k: int, ties: str, renormalize: bool) -> list[int]:
    return [rows.shape[1], k, ties == "last", renormalize, *rows.stride()]
