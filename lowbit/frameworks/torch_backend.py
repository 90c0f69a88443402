"""Turns implementations of ops into torch functions and registered ops. An eager call skips the dispatcher."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from lowbit.arrays import is_jax
from lowbit.frameworks import torch_gradients
from lowbit.frameworks.torch_autograd import define_no_gradient, with_gradient
from lowbit.frameworks.torch_checks import check_writable, common_device, torch_dtype
from lowbit.frameworks.torch_schema import Schema, flat_results
from lowbit.ops.definition import Op
from lowbit.ops.trees import holds, map_arrays, named_arrays
from lowbit.tensor import QuantizedTensor

Function = Callable[..., Any]

_BELOW_AUTOGRAD = torch._C._after_ADInplaceOrView_keyset
_DEVICE_KEYS = (torch.DispatchKey.CUDA, torch.DispatchKey.CPU, torch.DispatchKey.MPS)


class TorchBackend:
    """A set of implementations, registered under `torch.ops.<namespace>` for as long as this object lives.

    Attributes:
        functions: Has the public function of each registered op as an attribute.
    """

    def __init__(self, namespace: str, device_kinds: Sequence[str]) -> None:
        self.namespace, self.device_kinds, self.functions = namespace, tuple(device_kinds), SimpleNamespace()
        self._libraries = {"no_gradient": define_no_gradient(namespace)}
        for op, formula in torch_gradients.BACKWARD_OPS.items():
            self._define(op, TorchBackend.eager(self, op, functools.partial(formula, self.functions)))

    def register(self, op: Op[...], implementation: Function, on_jax: Function | None = None) -> Function:
        """Gives the public function. `implementation(results, *arguments)` fills the results.

        The gradients of `linear` and `expert_linear` call this backend's `dequantize`. A call with JAX arrays goes to
        `on_jax(out, *arguments)`.
        """
        return self._define(op, self.eager(op, implementation), on_jax)

    def eager(self, op: Op[...], implementation: Function) -> Function:
        """A function of `(out, *arguments)` that checks them, allocates the results and has them filled."""

        def run(out: Tensor | None, *arguments: Any) -> Any:
            specs, device = self.check(op, arguments, out)
            self.check_writes(op, arguments, out)
            results = allocate(specs, device) if out is None else out
            implementation(results, *plain_arguments(op, arguments))
            return results

        return run

    def check(self, op: Op[...], arguments: Sequence[Any], out: Tensor | None, *kinds: str) -> tuple[Any, torch.device]:
        """The results' specs and their device, which may also be of one of `kinds`."""
        specs, tensors = op.check(arguments, out), op.arrays(arguments)
        if out is not None:
            tensors.append(("out", out))
        return specs, common_device(op.name, self.device_kinds + kinds, tensors)

    @staticmethod
    def check_writes(op: Op[...], arguments: Sequence[Any], out: Tensor | None) -> None:
        if out is None and not op.mutates:
            return
        tensors = op.arrays(arguments)
        if out is not None:
            inputs = [(name, x) for name, x in tensors if not (name == op.in_place and _same_elements(x, out))]
            check_writable(op.name, "out", out, inputs)
        for name, tensor in tensors:
            if op.mutates and is_mutated(op, name):
                check_writable(op.name, name, tensor, [other for other in tensors if other[0] != name])

    def _define(self, op: Op[...], eager: Function, on_jax: Function | None = None) -> Function:
        name, schema = op.name, Schema(op)
        differentiable = with_gradient(op, self.functions, getattr(torch.ops, self.namespace).no_gradient)
        registered = self._register_with_torch(op, schema, eager, differentiable)
        grad_enabled, dispatch_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack

        def dispatch(out: Tensor | None, arguments: Sequence[Any]) -> Any:
            results = registered(*schema.flatten(arguments))
            if op.returns is QuantizedTensor:
                specs = op.check(arguments)
                results = replace(specs, arrays=dict(zip(specs.arrays, results)))
            if out is None:
                return op.returned(results, arguments)
            # The registered op has no `out`, so that autograd and the compilers need no rules for it.
            if out.shape != results.shape or out.dtype != results.dtype:
                raise ValueError(f"{name}: out must have the result's shape and dtype.")
            return out.copy_(results)

        def call(*values: Any) -> Any:
            out, arguments = values[0], values[1:]
            if is_compiling():
                return dispatch(out, arguments)
            if on_jax is not None and not isinstance(values[1], Tensor) and holds(is_jax, arguments):
                return on_jax(*values)
            if forward_ad._current_level >= 0:
                map_arrays(functools.partial(_refuse_tangent, name), arguments)
            needs_grad = grad_enabled() and _requires_grad(values)
            if dispatch_modes() or (needs_grad and out is not None):
                self.check(op, arguments, out, "meta")  # before the dispatcher refuses an argument in its own words
                if out is not None:
                    check_writable(name, "out", out, [])
                return dispatch(out, arguments)
            if needs_grad:
                return differentiable(functools.partial(eager, None, *arguments), arguments)
            results = eager(*values)
            if out is not None:
                increment_version(out)  # or autograd would not notice that a tensor it has saved was overwritten
            elif op.mutates:
                _mark_mutated(op, arguments)
                return op.returned(results, arguments)
            return results

        function = op.public_function(call, with_out=True)
        setattr(self.functions, name, function)
        return function

    def _register_with_torch(self, op: Op[...], schema: Schema, eager: Function, differentiable: Function) -> Function:
        def run(*flat: Any) -> Any:
            arguments = schema.unflatten(flat)
            if op.mutates:
                _mark_mutated(op, arguments)
            return flat_results(eager(None, *arguments))

        def fake(*flat: Any) -> Any:
            arguments = schema.unflatten(flat)
            return flat_results(allocate(op.check(arguments), op.arrays(arguments)[0][1].device))

        def below_autograd(*flat: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return registered(*flat)

        def autograd(keys: Any, *flat: Any) -> Any:
            if torch.is_grad_enabled() and _requires_grad(flat):
                return differentiable(functools.partial(below_autograd, *flat), schema.unflatten(flat))
            # Compiled code calls this, and a second pass through the dispatcher would cost more than the launch.
            is_plain = (keys & _BELOW_AUTOGRAD).highestPriorityTypeId() in _DEVICE_KEYS
            return run(*flat) if is_plain else below_autograd(*flat)

        if op.name in self._libraries:  # a notebook has run its cell again
            self._libraries.pop(op.name)._destroy()
        library = self._libraries[op.name] = torch.library.Library(self.namespace, "FRAGMENT")
        library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag, *torch_gradients.TAGS.get(op, ())))
        library.impl(op.name, run, "CompositeExplicitAutograd")
        library.impl(op.name, autograd, "Autograd", with_keyset=True)
        registered = getattr(getattr(torch.ops, self.namespace), op.name).default
        torch.library.register_fake(registered, fake, lib=library)
        return registered


def allocate(specs: Any, device: torch.device) -> Any:
    return map_arrays(lambda spec: torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device), specs)


def plain_arguments(op: Op[...], arguments: Sequence[Any], convert: Function = lambda tensor: tensor) -> list[Any]:
    """As `Op.plain`, with each tensor's values in its memory."""
    return op.plain(arguments, lambda tensor: convert(_resolved(tensor)))


def _resolved(tensor: Tensor) -> Tensor:
    """torch negates and zeroes some tensors lazily, so that their memory does not hold their values."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _requires_grad(values: Iterable[Any]) -> bool:
    for value in values:
        if value is None:
            continue
        kind = type(value)
        if kind is QuantizedTensor:
            for array in value.arrays.values():
                if getattr(array, "requires_grad", False):
                    return True
        elif _requires_grad(value) if kind is tuple or kind is list else getattr(value, "requires_grad", False):
            return True
    return False


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.shape == b.shape and a.dtype == b.dtype


def is_mutated(op: Op[...], array_name: str) -> bool:
    return array_name.partition(".")[0].partition("[")[0] in op.mutates


def _mark_mutated(op: Op[...], arguments: Sequence[Any]) -> None:
    for name in op.mutates:
        value = arguments[op.names.index(name)]
        increment_version(value if isinstance(value, Tensor) else [tensor for _, tensor in named_arrays(name, value)])


def _refuse_tangent(op: str, value: Any) -> None:
    if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{op}: the kernels have no forward-mode derivative.")
