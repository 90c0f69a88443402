"""Chooses among the tiled products."""

import torch

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.staging import can_stage
from lowbit.triton_kernels.launch import next_power_of_2
from lowbit.triton_kernels.matmul import clustered, staged, tiled
from lowbit.triton_kernels.matmul.operands import NO_ROUTING, SMALLEST_LAYER, Output, Routing


def tile_tokens(w: QuantizedTensor, m: int) -> int:
    return max(16, min(next_power_of_2(m), staged.MOST_TOKENS if can_stage(w) else tiled.MOST_TOKENS))


def linear_tokens(w: QuantizedTensor, m: int) -> int:
    """A small product takes narrower tiles, since a few wide ones would leave most of the card idle."""
    tokens, weights = tile_tokens(w, m), w.shape[0] * w.shape[1]
    if m <= 8 and can_stage(w):
        return 8
    if weights < SMALLEST_LAYER or not can_stage(w):
        return tokens
    return min(tokens, 32 if m * weights < 2**29 else 64 if m * weights < 2**31 else 128)


def multiply(x: torch.Tensor, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING) -> None:
    kernel = tiled if not can_stage(w) else clustered if tokens <= clustered.MOST_TOKENS else staged
    kernel.multiply(x, w, out, tokens, routing)
