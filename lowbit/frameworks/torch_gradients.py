"""The gradient formulas that all torch backends share."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit import ops
from lowbit.ops import Array, Op, Spec
from lowbit.tensor import QuantizedTensor

SLAB_WEIGHTS = 2**27
GROUPED_WEIGHTS, MOST_GROUPS = 2**28, 512  # of the experts that are decoded at once. torch takes under 1024 groups.

Formula = Callable[..., dict[str, Tensor]]


class Gradient(NamedTuple):
    formula: Formula
    unread: tuple[str, ...]


GRADIENTS: dict[Op[...], Gradient] = {}


def gradient_of(op: Op[...], unread: tuple[str, ...] = ()) -> Callable[[Formula], Formula]:
    """Registers `formula(backend, needed, grad, *arguments)`, which gives gradients by argument name.

    `backend` has the ops as attributes, `needed` names the arguments that need a gradient, and `grad` is a tuple if the
    op has several results. Arrays named in `unread` are not saved for the backward pass, and arrive as a Spec.
    """

    def decorate(formula: Formula) -> Formula:
        GRADIENTS[op] = Gradient(formula, unread)
        return formula

    return decorate


# These two are ops so that a compiler never sees the decoded weights, and cannot choose to keep them.
@Op
def linear_backward(grad: Array, w: QuantizedTensor) -> Spec:
    """`grad · dequantize(w)`."""
    return Spec((*grad.shape[:-1], w.shape[1]), grad.dtype)


@Op
def expert_linear_backward(grad: Array, w: QuantizedTensor, experts: Array, sum_slots: bool) -> Spec:
    """`linear_backward` with each slot's expert, summed over a token's slots if they shared one row of x."""
    return Spec((*grad.shape[: 1 if sum_slots else 2], w.shape[2]), grad.dtype)


def is_one_matmul(grad: Tensor, w: QuantizedTensor) -> bool:
    """Whether `linear_backward` runs as in a dense layer, with no slabs and no float32 copy of the result."""
    return (grad.is_cuda or grad.dtype == torch.float32) and math.prod(w.shape) <= SLAB_WEIGHTS


def _fill_linear_backward(backend: Any, result: Tensor, grad: Tensor, w: QuantizedTensor) -> None:
    rows = grad.reshape(math.prod(grad.shape[:-1]), w.shape[0])
    if is_one_matmul(grad, w):
        torch.mm(rows, backend.dequantize(w, rows.dtype), out=result.view(rows.shape[0], w.shape[1]))
    else:
        result.copy_(_times_weights(backend, rows, w, 0).view(result.shape))


def _fill_expert_linear_backward(
    backend: Any, result: Tensor, grad: Tensor, w: QuantizedTensor, experts: Tensor, sum_slots: bool
) -> None:
    n_experts, n, k = w.shape
    by_expert, order = experts.flatten().long().sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(n_experts + 1, device=grad.device), out_int32=True)
    rows, bounds = grad.flatten(0, 1).index_select(0, order), starts.tolist()
    # torch's grouped matmul takes bfloat16 rows that are multiples of 16 bytes.
    is_grouped = grad.dtype == torch.bfloat16 and n % 8 == k % 8 == 0 and 0 < n * k <= GROUPED_WEIGHTS
    step = min(GROUPED_WEIGHTS // (n * k), MOST_GROUPS) if is_grouped else 1
    products = rows.new_empty(len(rows), k, dtype=grad.dtype if is_grouped else torch.float32)
    if bounds[-1] - bounds[0] < len(rows):  # some slots have no expert
        products.zero_()
    for first in range(0, n_experts, step):
        stop = min(first + step, n_experts)
        if bounds[first] == bounds[stop]:
            continue
        some = slice(bounds[first], bounds[stop])
        if is_grouped:
            ends = starts[first + 1 : stop + 1] - some.start
            product = torch._grouped_mm(rows[some], _decoded_experts(backend, w, first, stop), ends)
        else:
            product = _times_weights(backend, rows[some], *matrix_of(w, first))
        products.index_copy_(0, order[some], product)
    products = products.view(*experts.shape, k)
    result.copy_(products.sum(1) if sum_slots else products)


def _decoded_experts(backend: Any, w: QuantizedTensor, first: int, stop: int) -> Tensor:
    if not w.declaration.flat:
        return backend.dequantize(w[first:stop], torch.bfloat16)
    (matrix, _), (_, n, k) = matrix_of(w, first), w.shape
    rows = torch.arange(first * n, stop * n, device=w.arrays["data"].device)
    return backend.dequantize(matrix, torch.bfloat16, rows=rows).view(-1, n, k)


def matrix_of(w: QuantizedTensor, expert: int) -> tuple[QuantizedTensor, int]:
    """A matrix that holds one expert of a stack, and the expert's first row in it."""
    n_experts, n, k = w.shape
    if w.declaration.flat:  # an expert may start in mid-block
        return replace(w, shape=(n_experts * n, k)), expert * n
    return replace(w.map(lambda array: array[expert]), shape=(n, k)), 0


BACKWARD_OPS: dict[Op[...], Callable[..., None]] = {
    linear_backward: _fill_linear_backward,
    expert_linear_backward: _fill_expert_linear_backward,
}
TAGS = {expert_linear_backward: (torch.Tag.cudagraph_unsafe,)}  # it reads the slot counts on the host


def _times_weights(backend: Any, x: Tensor, w: QuantizedTensor, first_row: int) -> Tensor:
    """`x [m, n]` times n rows of `w`, in float32. It decodes a slab of rows at a time."""
    (m, n), k = x.shape, w.shape[1]
    x = x if x.is_cuda else x.float()  # only CUDA multiplies 16-bit matrices into a float32 result
    widen: dict[str, Any] = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}
    total, step = x.new_zeros(m, k, dtype=torch.float32), max(1, SLAB_WEIGHTS // max(k, 1))
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, n, step):
            rows = torch.arange(first_row + start, first_row + min(start + step, n), device=x.device)
            total += torch.mm(x[:, start : start + step], backend.dequantize(w, x.dtype, rows=rows), **widen)
    return total


@gradient_of(ops.linear, unread=("x", "bias"))
def _linear(
    backend: Any, needed: Collection[str], grad: Tensor, x: Spec, w: QuantizedTensor, *_: Any
) -> dict[str, Tensor]:
    gradients = {}
    if "x" in needed:
        gradients["x"] = backend.linear_backward(grad, w)
    if "bias" in needed:
        gradients["bias"] = _sum_of_rows(grad)
    return gradients


@gradient_of(linear_backward, unread=("grad",))
def _linear_twice(
    backend: Any, needed: Collection[str], grad: Tensor, _: Spec, w: QuantizedTensor
) -> dict[str, Tensor]:
    return {"grad": backend.linear(grad, w)}


@gradient_of(ops.expert_linear, unread=("x",))
def _expert_linear(
    backend: Any, needed: Collection[str], grad: Tensor, x: Spec, w: QuantizedTensor, experts: Tensor, *_: Any
) -> dict[str, Tensor]:
    return {"x": backend.expert_linear_backward(grad, w, experts, len(x.shape) == 2)}


@gradient_of(expert_linear_backward, unread=("grad",))
def _expert_linear_twice(
    backend: Any, needed: Collection[str], grad: Tensor, _: Spec, w: QuantizedTensor, experts: Tensor, sum_slots: bool
) -> dict[str, Tensor]:
    return {"grad": backend.expert_linear(grad, w, experts)}


@gradient_of(ops.tail_rope)
def _tail_rope(
    backend: Any,
    needed: Collection[str],
    grad: Tensor,
    x: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    *options: Any,
) -> dict[str, Tensor]:
    inverse, _ = options
    rotated = backend.tail_rope(grad, positions, frequencies, inverse=not inverse, out_dtype=x.dtype)
    # The kernel zeroes non-finite inputs, but loss scaling needs to see a gradient that has overflowed.
    rotated = rotated.where(_finite_pairs(grad, frequencies.shape[0]), math.nan)
    return {"x": rotated.where(_finite_pairs(x, frequencies.shape[0]), 0)}


@gradient_of(ops.rmsnorm_rope)
def _rmsnorm_rope(
    backend: Any, needed: Collection[str], grad: Tensor, x: Tensor, weight: Tensor | None, *arguments: Any
) -> dict[str, Tensor]:
    positions, frequencies, eps, weight_offset, scale, _ = arguments
    grad = backend.rmsnorm_rope(grad, None, positions, -frequencies, scale=scale, out_dtype=torch.float32)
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
