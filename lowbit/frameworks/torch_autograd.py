"""Connects an op to its gradient formula. An input that has none gets an error in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.frameworks.torch_gradients import GRADIENTS
from lowbit.ops import Op, Spec
from lowbit.tensor import QuantizedTensor

_CURES = {"attention": " To train a transformers model, call model.set_attn_implementation('eager')."}


def define_no_gradient(namespace: str) -> torch.library.Library:
    """The error comes from an op so that it waits for a real backward pass: a compiler traces one regardless."""

    def refuse(grad: Tensor, shape: Sequence[int], message: str) -> Tensor:
        raise NotImplementedError(message)

    library = torch.library.Library(namespace, "FRAGMENT")
    library.define("no_gradient(Tensor grad, SymInt[] shape, str message) -> Tensor")
    library.impl("no_gradient", refuse, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::no_gradient", lambda grad, shape, _: grad.new_empty(shape), lib=library)
    return library


def with_gradient(op: Op[...], backend: Any, no_gradient: Callable[..., Tensor]) -> Callable[..., Any]:
    """A function of `(compute, arguments)` that gives `compute()`, recorded for autograd as a call of `op`."""

    def forward(ctx: Any, compute: Callable[[], Any], arguments: Sequence[Any], named: Any, *_: Tensor) -> Any:
        results, gradient = compute(), GRADIENTS.get(op)
        ctx.arrays = [(name, Spec(tensor.shape, tensor.dtype)) for name, tensor in named]
        ctx.specs = _filled(arguments, (spec for _, spec in ctx.arrays))
        ctx.save_for_backward(*[x if gradient and name not in gradient.unread else None for name, x in named])
        return results

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arrays, found = ctx.arrays, {}
        needed = {name: spec for (name, spec), need in zip(arrays, ctx.needs_input_grad[3:]) if need}
        if gradient := GRADIENTS.get(op):
            saved = (spec if tensor is None else tensor for (_, spec), tensor in zip(arrays, ctx.saved_tensors))
            found = gradient.formula(backend, needed, grads if len(grads) > 1 else grads[0], *_filled(ctx.specs, saved))
        for name, spec in needed.items():
            if name not in found:
                message = f"{op.name}: the kernels have no gradient for {name}.{_CURES.get(op.name, '')}"
                found[name] = no_gradient(grads[0].detach(), spec.shape, message)
        return None, None, None, *(found[name] if name in needed else None for name, _ in arrays)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name, (torch.autograd.Function,), methods)

    def apply(compute: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        if op.mutates:
            raise NotImplementedError(f"{op.name}: an op that writes in place has no gradient. Use torch.no_grad().")
        # Packed weights are constants. With scales tied to x, no layer made from a Parameter could be trained.
        if op.returns is QuantizedTensor:
            with torch.no_grad():
                return compute()
        named = op.arrays(arguments)
        return function.apply(compute, arguments, named, *[tensor for _, tensor in named])

    return apply


def _filled(values: Sequence[Any], arrays: Iterator[Any]) -> list[Any]:
    """With the next of `arrays` in place of each tensor or Spec. `map_arrays` would take longer than the kernel."""
    filled = []
    for value in values:
        if isinstance(value, (Tensor, Spec)):
            value = next(arrays)
        elif isinstance(value, QuantizedTensor):
            parts = dict(zip(value.arrays, arrays))
            value = QuantizedTensor(value.format, value.shape, parts, value.block_size, value.nested_block_size)
        elif isinstance(value, (list, tuple)):
            value = _filled(value, arrays)
        filled.append(value)
    return filled
