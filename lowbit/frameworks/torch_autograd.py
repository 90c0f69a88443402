"""Connects a registered op to its gradient formula. An input that has none gets an error in the backward pass."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.frameworks.torch_gradients import GRADIENTS
from lowbit.frameworks.torch_schema import Schema
from lowbit.ops import Op, Spec
from lowbit.ops.trees import map_arrays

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


class Autograd:
    def __init__(self, op: Op[...], schema: Schema, backend: Any, no_gradient: Callable[..., Tensor]) -> None:
        self.op, self.schema, self.backend, self.no_gradient = op, schema, backend, no_gradient

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments, gradient = self.schema.unflatten(inputs), GRADIENTS.get(self.op)
        ctx.is_tensor = [isinstance(value, Tensor) for value in inputs]
        ctx.specs = map_arrays(lambda tensor: Spec(tensor.shape, tensor.dtype), arguments)
        tensors = self.op.arrays(arguments)
        ctx.save_for_backward(*(x if gradient and name not in gradient.unread else None for name, x in tensors))

    def backward(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # For each of the dispatcher's arguments, whether each of its tensors needs a gradient.
        needs = [
            need if isinstance(need, list) else [need] * is_tensor
            for need, is_tensor in zip(ctx.needs_input_grad, ctx.is_tensor)
        ]
        arrays = list(self.op.arrays(ctx.specs))
        needed = {name: spec for (name, spec), need in zip(arrays, itertools.chain(*needs)) if need}
        found = {}
        if gradient := GRADIENTS.get(self.op):
            saved = iter(ctx.saved_tensors)
            arguments = map_arrays(lambda spec: spec if (tensor := next(saved)) is None else tensor, ctx.specs)
            found = gradient.formula(self.backend, needed, grads if len(grads) > 1 else grads[0], *arguments)
        for name, spec in needed.items():
            if name not in found:
                message = f"{self.op.name}: the kernels have no gradient for {name}.{_CURES.get(self.op.name, '')}"
                grad = grads[0] if isinstance(grads[0], Tensor) else grads[0][0]
                found[name] = self.no_gradient(grad.detach(), spec.shape, message)
        ordered = (found[name] if name in needed else None for name, _ in arrays)
        return tuple(
            [next(ordered) for _ in need] if isinstance(need, list) else next(ordered) if is_tensor else None
            for need, is_tensor in zip(ctx.needs_input_grad, ctx.is_tensor)
        )
