"""Several linear layers that read the same input. Neighbours of one format share a launch."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from lowbit import ops
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.matmul import choose, slabs
from lowbit.triton_kernels.matmul.operands import JOIN_ROWS, Joined, output
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

Layer = tuple[QuantizedTensor, Buffer | None]


@ops.joint_linear.implement("triton")
def joint_linear(
    plan: Plan, out: Buffer, x: Buffer, weights: Sequence[QuantizedTensor], biases: Sequence[Buffer] | None
) -> None:
    if not out.size:
        return
    x, y, first = plan.matrix(x), plan.matrix(out), 0
    layers = [(w, bias and plan.contiguous(bias)) for w, bias in zip(weights, biases or itertools.repeat(None))]
    for _, alike in itertools.groupby(layers, _join_key):
        first = _multiply(plan, x, list(alike), y, first)


def _multiply(plan: Plan, x: Buffer, layers: list[Layer], y: Buffer, first: int) -> int:
    """Fills the columns of `y` from `first` on, and gives the next."""
    (w, bias), starts = layers[0], list(itertools.accumulate(w.shape[0] for w, _ in layers))
    whole = replace(w, shape=(starts[-1], w.shape[1]))
    choice = choose.for_linear(plan, whole, x.shape[0], x.dtype == "float32", bias is not None, joint=True)
    if len(layers) > 1 and choice.multiply is slabs.multiply:
        for layer in layers:
            first = _multiply(plan, x, [layer], y, first)
        return first
    if starts[-1]:
        joined = (Joined(w.arrays["data"], *ends) for (w, _), ends in zip(layers[1:], itertools.pairwise(starts)))
        biases = (bias for _, bias in layers[1:] if bias)
        out = output(plan, y.view((x.shape[0], starts[-1]), y.strides, first), bias)
        choice.multiply(plan, x, whole, out._replace(joined=tuple(joined), joined_biases=tuple(biases)))
    return first + starts[-1]


def _join_key(layer: Layer) -> Hashable:
    """Equal for layers that one launch can take."""
    w, bias = layer
    data = w.arrays["data"]
    if len(w.arrays) > 1 or not data.size or w.shape[0] % JOIN_ROWS or not (data.is_aligned and data.is_contiguous):
        return object()
    return w.format, bias and bias.dtype
