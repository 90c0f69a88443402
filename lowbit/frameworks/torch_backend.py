"""Turns implementations of ops into torch functions and registered ops. A plain eager call skips the dispatcher."""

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
from torch.utils._pytree import tree_map_only

from lowbit.arrays import dtype_name
from lowbit.frameworks import torch_gradients
from lowbit.frameworks.torch_autograd import Autograd, define_no_gradient
from lowbit.frameworks.torch_checks import check_writable, common_device, torch_dtype
from lowbit.frameworks.torch_schema import Schema, flat_results
from lowbit.ops.checks import is_integer
from lowbit.ops.definition import ARRAY_OR_INT, DType, Op
from lowbit.ops.trees import map_arrays
from lowbit.tensor import QuantizedTensor

Function = Callable[..., Any]

_CONVERSIONS: dict[Any, Function] = {
    DType: dtype_name,
    ARRAY_OR_INT: lambda value: int(value) if is_integer(value) else value,
    int: int,
    float: float,
    bool: bool,
}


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

    def register(self, op: Op[...], implementation: Function) -> Function:
        """Gives the public function. `implementation(results, *arguments)` fills the results.

        The gradients of `linear` and `expert_linear` call this backend's `dequantize`.
        """
        return self._define(op, self.eager(op, implementation))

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
        specs, tensors = op.check(arguments, out), list(op.arrays(arguments))
        if out is not None:
            tensors.append(("out", out))
        return specs, common_device(op.name, self.device_kinds + kinds, tensors)

    @staticmethod
    def check_writes(op: Op[...], arguments: Sequence[Any], out: Tensor | None) -> None:
        if out is None and not op.mutates:
            return
        tensors = list(op.arrays(arguments))
        if out is not None:
            inputs = [(name, x) for name, x in tensors if not (name == op.in_place and _same_elements(x, out))]
            check_writable(op.name, "out", out, inputs)
        for name, tensor in tensors:
            if _is_mutated(op, name):
                check_writable(op.name, name, tensor, [other for other in tensors if other[0] != name])

    def _define(self, op: Op[...], eager: Function) -> Function:
        name, schema = op.name, Schema(op)
        registered = self._register_with_torch(op, schema, eager)
        grad_enabled, dispatch_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack
        packs = op.returns is QuantizedTensor

        def dispatch(out: Tensor | None, arguments: Sequence[Any]) -> Any:
            if op.mutates and grad_enabled() and any(x.requires_grad for _, x in op.arrays(arguments)):
                raise NotImplementedError(f"{name}: an op that writes in place has no gradient. Use torch.no_grad().")
            flat = schema.flatten(arguments)
            if packs:
                # Packed weights are constants. With scales tied to x, no layer made from a Parameter could be trained.
                specs, arrays = op.check(arguments), registered(*tree_map_only(Tensor, Tensor.detach, flat))
                results = replace(specs, arrays=dict(zip(specs.arrays, arrays)))
            else:
                results = registered(*flat)
            if out is None:
                return op.returned(results, arguments)
            # The registered op has no `out`, so that autograd and the compilers need no rules for it.
            if out.shape != results.shape or out.dtype != results.dtype:
                raise ValueError(f"{name}: out must have the result's shape and dtype.")
            return out.copy_(results)

        def call(out: Tensor | None, *arguments: Any) -> Any:
            if is_compiling():
                return dispatch(out, arguments)
            if forward_ad._current_level >= 0:
                map_arrays(functools.partial(_refuse_tangent, name), arguments)
            if dispatch_modes() or _needs_dispatcher((out, *arguments), grad_enabled()):
                self.check(op, arguments, out, "meta")  # before the dispatcher refuses an argument in its own words
                if out is not None:
                    check_writable(name, "out", out, [])
                return dispatch(out, arguments)
            results = eager(out, *arguments)
            if out is not None:
                increment_version(out)  # or autograd would not notice that a tensor it has saved was overwritten
            elif op.mutates:
                _mark_mutated(op, arguments)
                return op.returned(results, arguments)
            return results

        function = op.public_function(call, with_out=True)
        setattr(self.functions, name, function)
        return function

    def _register_with_torch(self, op: Op[...], schema: Schema, eager: Function) -> Function:
        def run(*flat: Any) -> Any:
            arguments = schema.unflatten(flat)
            if op.mutates:
                _mark_mutated(op, arguments)
            return flat_results(eager(None, *arguments))

        def fake(*flat: Any) -> Any:
            arguments = schema.unflatten(flat)
            return flat_results(allocate(op.check(arguments), next(op.arrays(arguments))[1].device))

        if op.name in self._libraries:  # a notebook has run its cell again
            self._libraries.pop(op.name)._destroy()
        library = self._libraries[op.name] = torch.library.Library(self.namespace, "FRAGMENT")
        library.define(schema.text, tags=(torch.Tag.pt2_compliant_tag, *torch_gradients.TAGS.get(op, ())))
        library.impl(op.name, run, "CompositeExplicitAutograd")
        namespace = getattr(torch.ops, self.namespace)
        registered = getattr(namespace, op.name).default
        torch.library.register_fake(registered, fake, lib=library)
        if not op.mutates:
            autograd = Autograd(op, schema, self.functions, namespace.no_gradient)
            torch.library.register_autograd(registered, autograd.backward, setup_context=autograd.save, lib=library)
        return registered


def allocate(specs: Any, device: torch.device) -> Any:
    return map_arrays(lambda spec: torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device), specs)


def plain_arguments(op: Op[...], arguments: Sequence[Any]) -> list[Any]:
    """With Python's own numbers in place of NumPy's, and names in place of dtypes."""
    return [
        _CONVERSIONS[kind](value) if kind in _CONVERSIONS and (value is not None or not optional) else value
        for (_, kind, optional), value in zip(op.parameters, arguments)
    ]


def _needs_dispatcher(values: Iterable[Any], grad_enabled: bool) -> bool:
    """Whether a tensor needs a gradient, or is lazily negated or zero, so that its memory does not hold its values."""
    for value in values:
        if value is None:
            continue
        if isinstance(value, Tensor):
            if (grad_enabled and value.requires_grad) or value.is_neg() or value._is_zerotensor():
                return True
        elif type(value) is QuantizedTensor:
            if _needs_dispatcher(value.arrays.values(), grad_enabled):
                return True
        elif isinstance(value, (tuple, list)) and _needs_dispatcher(value, grad_enabled):
            return True
    return False


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.shape == b.shape and a.dtype == b.dtype


def _is_mutated(op: Op[...], array_name: str) -> bool:
    return array_name.partition(".")[0].partition("[")[0] in op.mutates


def _mark_mutated(op: Op[...], arguments: Sequence[Any]) -> None:
    increment_version([tensor for name, tensor in op.arrays(arguments) if _is_mutated(op, name)])


def _refuse_tangent(op: str, value: Any) -> None:
    if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{op}: the kernels have no forward-mode derivative.")
