"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from lowbit import ops
from lowbit.metal_kernels.launch import Shader, thread_each
from lowbit.metal_kernels.operands import ELEMENT_TYPES

Partial: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_MERGE = Shader("merge_attention.metal", "merge_attention")


@ops.merge_attention.implement("metal")
def merge_attention(merged: Partial, partials: Sequence[Sequence[torch.Tensor]]) -> None:
    # A kernel has 31 buffers at most, so the partials are copied into three.
    merge_stacked(merged, [torch.stack(field).contiguous() for field in zip(*partials)])


def merge_stacked(merged: Partial, stacks: Sequence[torch.Tensor]) -> None:
    """`stacks` has the partials' three fields, each stacked along a first axis."""
    out, max_logit, _ = merged
    rows, v_dim = max_logit.numel(), out.shape[-1]
    shape = [len(stacks[0]), rows, v_dim, ELEMENT_TYPES.index(out.dtype)]
    _MERGE(*stacks, *merged, shape, **thread_each(max(v_dim, 1), rows))
