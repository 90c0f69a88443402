"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

import torch

from lowbit import ops
from lowbit.metal_kernels.attention import Partial
from lowbit.metal_kernels.launch import Shader, thread_each

_MERGE = Shader("merge_attention.metal", "merge_attention")


@ops.merge_attention.implement("metal")
def merge_attention(merged: Partial, partials: Sequence[Sequence[torch.Tensor]]) -> None:
    # A kernel has 31 buffers at most, so the partials are copied into three.
    stacks = [torch.stack(field).contiguous() for field in zip(*partials)]
    out, max_logit, exp_sum = merged
    rows, v_dim = max_logit.numel(), out.shape[-1]
    _MERGE(*stacks, out, max_logit, exp_sum, [len(partials), rows, v_dim], **thread_each(max(v_dim, 1), rows))
