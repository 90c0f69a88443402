"""Joins attention over disjoint sets of keys into attention over their union."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from lowbit import ops
from lowbit.metal_kernels.launch import Shader, thread_each
from lowbit.metal_kernels.operands import ELEMENT_TYPES

# `out`, and the statistics `max_logit` and `exp_sum` if they are wanted.
Partial: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]

_MERGE = Shader("merge_attention.metal", "merge_attention")


@ops.merge_attention.implement("metal")
def merge_attention(merged: Partial, partials: Sequence[Sequence[torch.Tensor]]) -> None:
    # A kernel has 31 buffers at most, so the partials are copied into one.
    joined = torch.cat([tensor.reshape(-1) for field in zip(*partials) for tensor in field])
    merge_joined(merged, joined, len(partials))


def merge_joined(merged: Partial, joined: torch.Tensor, count: int) -> None:
    """`joined` holds the `out` of all `count` partials, then their `max_logit`, and then their `exp_sum`."""
    out, max_logit, _ = merged
    rows, v_dim = math.prod(out.shape[:-1]), out.shape[-1]
    shape = [count, rows, v_dim, ELEMENT_TYPES.index(out.dtype), max_logit is not None]
    _MERGE(joined, *merged, shape, **thread_each(max(v_dim, 1), rows))
