"""Connects an op to its gradient formula. An input that has none gets an error in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.frameworks.torch_gradients import GRADIENTS, is_one_matmul
from lowbit.ops import Op, Spec, linear
from lowbit.ops.trees import map_arrays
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

    def forward(ctx: Any, compute: Callable[[], Any], arguments: Sequence[Any], *tensors: Tensor) -> Any:
        results, gradient = compute(), GRADIENTS.get(op)
        ctx.specs = map_arrays(lambda tensor: Spec(tensor.shape, tensor.dtype), arguments)
        named = op.arrays(arguments)
        ctx.save_for_backward(*(x if gradient and name not in gradient.unread else None for name, x in named))
        return results

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        arrays, found = op.arrays(ctx.specs), {}
        needed = {name: spec for (name, spec), need in zip(arrays, ctx.needs_input_grad[2:]) if need}
        if gradient := GRADIENTS.get(op):
            saved = iter(ctx.saved_tensors)
            arguments = map_arrays(lambda spec: spec if (tensor := next(saved)) is None else tensor, ctx.specs)
            found = gradient.formula(backend, needed, grads if len(grads) > 1 else grads[0], *arguments)
        for name, spec in needed.items():
            if name not in found:
                message = f"{op.name}: the kernels have no gradient for {name}.{_CURES.get(op.name, '')}"
                found[name] = no_gradient(grads[0].detach(), spec.shape, message)
        return None, None, *(found[name] if name in needed else None for name, _ in arrays)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name, (torch.autograd.Function,), methods)

    def apply(compute: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        if op is linear and _is_frozen(*arguments[1:3]):
            return _FrozenLinear.apply(arguments[0], compute, backend, arguments[1])
        if op.mutates:
            raise NotImplementedError(f"{op.name}: an op that writes in place has no gradient. Use torch.no_grad().")
        # Packed weights are constants. With scales tied to x, no layer made from a Parameter could be trained.
        if op.returns is QuantizedTensor:
            with torch.no_grad():
                return compute()
        return function.apply(compute, arguments, *(tensor for _, tensor in op.arrays(arguments)))

    return apply


class _FrozenLinear(torch.autograd.Function):
    """Fine-tuning passes through hundreds of these in a step, and the general function takes the host twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Callable[[], Tensor], backend: Any, w: QuantizedTensor) -> Tensor:
        ctx.rest = backend, w.format, w.shape, tuple(w.arrays), w.block_size, w.nested_block_size
        ctx.save_for_backward(*w.arrays.values())
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, format, shape, names, *sizes = ctx.rest
        w = QuantizedTensor(format, shape, dict(zip(names, ctx.saved_tensors)), *sizes)
        # A second derivative or a compiler would keep the decoded weights, and autocast would round them.
        is_watched = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack()
        if is_watched or torch._C._is_any_autocast_enabled() or not is_one_matmul(grad, w):
            return backend.linear_backward(grad, w), None, None, None
        return grad @ backend.dequantize(w, grad.dtype), None, None, None


def _is_frozen(w: Any, bias: Any) -> bool:
    if not isinstance(w, QuantizedTensor):  # which the checks will name
        return False
    return not any(getattr(array, "requires_grad", False) for array in (bias, *w.arrays.values()))
