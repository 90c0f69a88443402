"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

import torch

from lowbit import checks
from lowbit.metal_kernels.attention import Partial
from lowbit.metal_kernels.launch import Shader, common_device, thread_each

_MERGE = Shader("merge_attention.metal", "merge_attention")


def merge_attention(partials: Sequence[Sequence[torch.Tensor]]) -> Partial:
    """The `(out, max_logit, exp_sum)` over all the keys of `partials`, which are such triples too."""
    checks.merge_attention(partials)
    named = {
        f"{name} of partials[{i}]": tensor
        for i, partial in enumerate(partials)
        for name, tensor in zip(("out", "max_logit", "exp_sum"), partial)
    }
    common_device("merge_attention", **named)
    # A kernel has 31 buffers at most, so the partials are copied into three.
    stacks = [torch.stack(field).contiguous() for field in zip(*partials)]
    out, max_logit, exp_sum = (stack.new_empty(stack.shape[1:]) for stack in stacks)
    rows, v_dim = max_logit.numel(), out.shape[-1]
    _MERGE(*stacks, out, max_logit, exp_sum, [len(partials), rows, v_dim], **thread_each(max(v_dim, 1), rows))
    return out, max_logit, exp_sum
