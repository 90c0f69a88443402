"""The linear layer of a mixture of experts, over packed weights."""

import torch
import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.launch import launch
from lowbit.triton_kernels.matmul import cuda_cores, tensor_cores
from lowbit.triton_kernels.matmul.operands import Routing, output


@ops.expert_linear.implement("triton")
def expert_linear(y: torch.Tensor, x: torch.Tensor, w: QuantizedTensor, experts: torch.Tensor) -> None:
    if y.numel() == 0:
        return
    (n_experts, n, k), slots = w.shape, experts.numel()
    experts, slots_per_row = experts.contiguous(), y.shape[1] if x.ndim == 2 else 1
    x, out = x.flatten(0, -2), output(y.view(slots, n), None)

    # Sorting the slots by expert pays once several share one.
    if slots <= max(8, n_experts) or k == 0 or n_experts == 0:
        multiply, tokens = cuda_cores.multiply, 1
    elif x.dtype == torch.float32:
        multiply, tokens = cuda_cores.multiply, cuda_cores.MOST_TOKENS
    else:
        multiply, tokens = tensor_cores.multiply, tensor_cores.tile_tokens(w, cdiv(slots, n_experts))
    order = _order(experts, n_experts, tokens) if tokens > 1 else None
    multiply(x, w, out, tokens, Routing(experts, n_experts, slots_per_row, order))


def _order(experts: torch.Tensor, n_experts: int, tokens: int) -> torch.Tensor:
    """The slots by expert, in tiles of `tokens`. The length is a bound, since the host never sees the counts."""
    slots, groups = experts.numel(), n_experts + 1
    order = experts.new_empty((slots // tokens + groups) * tokens, dtype=torch.int32)
    launch(_sort, (groups,), experts.device, experts, order, slots, n_experts, TOKENS=tokens, BLOCK=2048, num_warps=8)
    return order


@triton.jit(do_not_specialize=["slots", "n_experts"])
def _sort(
    experts: tl.tensor,
    order: tl.tensor,
    slots: tl.tensor,
    n_experts: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program `g` lists the slots of expert `g`, and the last program those of no expert.

    A group that has `before` slots ahead of it starts at tile `before // TOKENS + g`, which leaves room for padding.
    """
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        earlier += (_groups(experts, first + tl.arange(0, BLOCK), slots, n_experts) < group).to(tl.int32)
    before = tl.sum(earlier)

    start = (before // TOKENS + group) * TOKENS
    count = 0
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        mine = (_groups(experts, slot, slots, n_experts) == group).to(tl.int32)
        tl.store(order + start + count + tl.cumsum(mine, 0) - 1, slot, mine != 0)
        count += tl.sum(mine)

    padding = start + count + tl.arange(0, 2 * TOKENS)
    tl.store(order + padding, -1, padding < ((before + count) // TOKENS + group + 1) * TOKENS)


@triton.jit
def _groups(experts: tl.tensor, slot: tl.tensor, slots: tl.tensor, n_experts: tl.tensor) -> tl.tensor:
    expert = tl.load(experts + slot, slot < slots, 0).to(tl.int64)
    return tl.where(slot < slots, tl.where((expert >= 0) & (expert < n_experts), expert, n_experts), n_experts + 1)
