"""The gradients of the registered ops.

Each takes the backend's `torch.ops` namespace, the names of the inputs that need a gradient, the result's gradient and
the op's arguments, and gives gradients by name. Autograd rounds them to their inputs' dtypes.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.tensor import QuantizedTensor
from lowbit.torch_schemas import flatten

SLAB_WEIGHTS = 2**26


class Gradient(NamedTuple):
    compute: Callable[..., dict[str, Tensor]]
    unread: tuple[str, ...] = ()  # arguments that are not kept for the backward pass, and arrive as None


def linear_backward(ops: Any, x: Tensor, w: QuantizedTensor) -> Tensor:
    """`x · dequantize(w)`, decoding a slab of rows at a time and summing in float32."""
    n, k = w.shape
    matrix = x.reshape(math.prod(x.shape[:-1]), n)
    # Only CUDA multiplies 16-bit matrices into a float32 result.
    matrix = matrix if x.is_cuda else matrix.float()
    widen: dict[str, Any] = {} if matrix.dtype == torch.float32 else {"out_dtype": torch.float32}
    total, step = matrix.new_zeros(len(matrix), k, dtype=torch.float32), max(1, SLAB_WEIGHTS // max(k, 1))
    with torch.autocast(x.device.type, enabled=False):
        for first in range(0, n, step):
            rows = torch.arange(first, min(first + step, n), device=x.device)
            total += torch.mm(matrix[:, first : first + step], ops.dequantize(matrix.dtype, rows, *flatten(w)), **widen)
    return total.to(x.dtype).view(*x.shape[:-1], k)


def _linear(ops: Any, needed: Collection[str], grad: Tensor, x: None, bias: None, *w: Any) -> dict[str, Tensor]:
    gradients = {}
    if "x" in needed:
        gradients["x"] = ops.linear_backward(grad, *w)
    if "bias" in needed:
        gradients["bias"] = _sum_of_rows(grad)
    return gradients


def _linear_backward(ops: Any, needed: Collection[str], grad: Tensor, x: None, *w: Any) -> dict[str, Tensor]:
    return {"x": ops.linear(grad, None, *w)}


def _tail_rope(
    ops: Any, needed: Collection[str], grad: Tensor, x: Tensor, positions: Tensor, frequencies: Tensor, *options: Any
) -> dict[str, Tensor]:
    inverse, _ = options
    turned_back = ops.tail_rope(grad, positions, frequencies, not inverse, x.dtype)
    # The kernel sanitises, but a gradient that has overflowed must stay visible, as loss scaling depends on that.
    turned_back = turned_back.where(_finite_pairs(grad, frequencies.shape[0]), math.nan)
    return {"x": turned_back.where(_finite_pairs(x, frequencies.shape[0]), 0)}


def _rmsnorm_rope(
    ops: Any, needed: Collection[str], grad: Tensor, x: Tensor, weight: Tensor | None, *arguments: Any
) -> dict[str, Tensor]:
    positions, frequencies, eps, weight_offset, scale, _ = arguments
    grad = ops.rmsnorm_rope(grad, None, positions, -frequencies, eps, 0.0, scale, torch.float32)
    if weight is None:
        return {"x": grad}
    inverse_rms = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    unit, unit_grad = x * inverse_rms, grad * (weight_offset + weight.float())
    along = unit * (unit * unit_grad).mean(-1, keepdim=True)
    return {"x": inverse_rms * (unit_grad - along), "weight": _sum_of_rows(grad * unit)}


def _finite_pairs(x: Tensor, pairs: int) -> Tensor:
    """Where `tail_rope` lets `x` through."""
    copied, tail = x.isfinite().split([x.shape[-1] - 2 * pairs, 2 * pairs], dim=-1)
    return torch.cat([copied, (tail[..., 0::2] & tail[..., 1::2]).repeat_interleave(2, dim=-1)], dim=-1)


def _sum_of_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2).sum(0, dtype=torch.float32)


GRADIENTS = {
    "linear": Gradient(_linear, unread=("x", "bias")),
    "linear_backward": Gradient(_linear_backward, unread=("x",)),
    "tail_rope": Gradient(_tail_rope),
    "rmsnorm_rope": Gradient(_rmsnorm_rope),
}
