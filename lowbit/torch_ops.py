"""Registers a backend's kernels as torch ops, for autograd and the compilers. A plain eager call goes around them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from lowbit import checks
from lowbit.tensor import QuantizedTensor
from lowbit.torch_checks import common_device
from lowbit.torch_gradients import GRADIENTS, linear_backward
from lowbit.torch_schemas import SCHEMAS

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_DEVICE_KINDS = ("cuda", "mps", "cpu", "meta")  # a kernel refuses those that are not its own
_ATTENTION_CURE = " To train a transformers model, call model.set_attn_implementation('eager')."


class TorchOps:
    """The ops under `torch.ops.<namespace>`. They stay registered for as long as this object lives."""

    def __init__(self, namespace: str) -> None:
        self._library = torch.library.Library(namespace, "DEF")
        self._ops = getattr(torch.ops, namespace)
        # The error comes from an op so that it waits for a real backward pass: a compiler traces one regardless.
        self._library.define("no_gradient(Tensor grad, SymInt[] shape, str message) -> Tensor")
        self._library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
        torch.library.register_fake(
            self._ops.no_gradient.default, lambda grad, shape, message: grad.new_empty(shape), lib=self._library
        )
        self._define("linear_backward", functools.partial(linear_backward, self._ops))

    def register(self, kernel: Kernel) -> Kernel:
        """Defines the op of the kernel's name, and gives the function that users call."""
        name = kernel.__name__
        op, call_op, check = self._define(name, kernel), SCHEMAS[name].call, _checker(kernel)
        grad_enabled, dispatch_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack

        def function(*args: Any, **named: Any) -> Any:
            if is_compiling():
                return call_op(op, *args, **named)
            if forward_ad._current_level >= 0:
                _refuse_tangents(name, tree_leaves((args, named)))
            if dispatch_modes() or (grad_enabled() and _any_requires_grad((*args, *named.values()))):
                check(*args, **named)
                return call_op(op, *args, **named)
            result = kernel(*args, **named)
            if named and named.get("out") is not None:
                increment_version(result)  # or autograd would not notice that a tensor it has saved was overwritten
            return result

        # torch.compile keeps its cache, which has a small limit, on the code object.
        function.__code__ = function.__code__.replace(co_name=name)
        functools.update_wrapper(function, kernel)
        function.__module__ = kernel.__module__.rpartition(".")[0]  # where pickle finds it
        return cast(Kernel, function)

    def _define(self, name: str, kernel: Callable[..., Any]) -> Any:
        schema = SCHEMAS[name]
        self._library.define(name + schema.signature, tags=(torch.Tag.pt2_compliant_tag,))
        self._library.impl(name, functools.partial(schema.run, kernel), "CompositeExplicitAutograd")
        op = getattr(self._ops, name).default
        torch.library.register_fake(op, schema.fake, lib=self._library)
        autograd = _Autograd(self._ops, name, [argument.name for argument in op._schema.arguments])
        torch.library.register_autograd(op, autograd.backward, setup_context=autograd.save, lib=self._library)
        return op


class _Autograd:
    """Gives each input the gradient that GRADIENTS has for it, and an error where there is none."""

    def __init__(self, ops: Any, name: str, arguments: Sequence[str]) -> None:
        self.ops, self.name, self.arguments, self.gradient = ops, name, arguments, GRADIENTS.get(name)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors = {name: value for name, value in zip(self.arguments, inputs) if isinstance(value, Tensor)}
        unread = self.arguments if self.gradient is None else self.gradient.unread
        ctx.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        ctx.options = [None if name in tensors else value for name, value in zip(self.arguments, inputs)]
        ctx.save_for_backward(*(None if name in unread else tensors.get(name) for name in self.arguments))

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad = grads[0] if isinstance(grads[0], Tensor) else grads[0][0]
        needed = [name for name, wanted in zip(self.arguments, ctx.needs_input_grad) if wanted]
        found = {}
        if self.gradient is not None:
            inputs = (option if tensor is None else tensor for tensor, option in zip(ctx.saved_tensors, ctx.options))
            found = self.gradient.compute(self.ops, needed, grad, *inputs)
        for name in needed:
            if name not in found:
                cure = _ATTENTION_CURE if self.name == "attention" else ""
                message = f"{self.name}: the kernels have no gradient for {name}.{cure}"
                found[name] = self.ops.no_gradient(grad.detach(), ctx.shapes[name], message)
        return tuple(found[name] if name in needed else None for name in self.arguments)


def _refuse(grad: Tensor, shape: Sequence[int], message: str) -> Tensor:
    raise NotImplementedError(message)


def _refuse_tangents(name: str, values: Iterable[Any]) -> None:
    if any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values):
        raise NotImplementedError(f"{name}: the kernels have no forward-mode derivative.")


def _any_requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if getattr(value, "requires_grad", False):
            return True
        kind = type(value)
        if kind is QuantizedTensor:
            for array in value.arrays.values():
                if getattr(array, "requires_grad", False):
                    return True
        elif (kind is tuple or kind is list) and _any_requires_grad(value):
            return True
    return False


def _checker(kernel: Callable[..., Any]) -> Callable[..., None]:
    """The kernel's own checks, to run before the dispatcher can refuse an argument in its own words."""
    name, signature = kernel.__name__, inspect.signature(kernel)
    check = getattr(checks, name)
    checked = tuple(inspect.signature(check).parameters)

    def run(*args: Any, **named: Any) -> None:
        bound = signature.bind(*args, **named)
        bound.apply_defaults()
        check(*(bound.arguments[parameter] for parameter in checked))
        if name != "merge_attention":  # whose tensors are nested
            common_device(name, _DEVICE_KINDS, **bound.arguments)

    return run
