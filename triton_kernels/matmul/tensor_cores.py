"""Chooses between the two tiled products."""

import torch

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.staging import can_stage
from lowbit.triton_kernels.launch import next_power_of_2
from lowbit.triton_kernels.matmul import staged, tiled
from lowbit.triton_kernels.matmul.operands import NO_ROUTING, Output, Routing


def tile_tokens(w: QuantizedTensor, m: int) -> int:
    return max(16, min(next_power_of_2(m), staged.MOST_TOKENS if can_stage(w) else tiled.MOST_TOKENS))


def multiply(x: torch.Tensor, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING) -> None:
    (staged if can_stage(w) else tiled).multiply(x, w, out, tokens, routing)
