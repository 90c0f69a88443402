"""What the adapters of llama.cpp's and MLX's Metal kernels share."""

from collections.abc import Callable

import torch

from lowbit import QuantizedTensor
from lowbit.bench.metal_llama import LlamaCpp
from lowbit.bench.metal_mlx import Mlx
from lowbit.conformance import Unsupported


def linear_through(kernels: LlamaCpp | Mlx) -> Callable[..., torch.Tensor]:
    def linear(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not kernels.weights_per_pass(w.format):
            raise Unsupported("this format")
        if not x.numel() or 0 in w.shape:
            raise Unsupported("an empty dimension")
        y = kernels.linear(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)
        return (y if bias is None else y + bias.float()).to(x.dtype)

    return linear
