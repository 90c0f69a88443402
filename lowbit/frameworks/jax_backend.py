"""Makes a backend's kernels a JAX function that works under every transformation.

From the outside in, a call passes through `jit`, explicit sharding, the derivative, `vmap`, automatic sharding, and a
primitive that has the backend lower it.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from lowbit.arrays import is_torch
from lowbit.caches import on_clear
from lowbit.frameworks import jax_batching, jax_gradients, jax_sharding
from lowbit.frameworks.jax_call import Call, Implementation
from lowbit.ops import Op
from lowbit.ops.trees import holds

# The checks take longer than an eager call does, so one with a known signature skips them.
MAX_SIGNATURES = 1024
_checked: dict[Hashable, Call] = {}


def run(op: Op[...], implementation: Implementation, out: Any, arguments: Sequence[Any]) -> Any:
    if out is not None:
        raise TypeError(f"{op.name}: JAX arrays cannot be written, so out must be None. Donate under jax.jit instead.")
    values, tree = jax.tree_util.tree_flatten(arguments)
    signature = _signature(op, implementation, tree, values)
    if (call := _checked.get(signature)) is not None:
        return _jitted(op.name)(call, *[value for value in values if hasattr(value, "aval")])
    op.check(arguments)
    for name, value in zip(op.names, arguments):
        if holds(is_torch, value):
            raise TypeError(f"{op.name}: {name} holds a torch tensor, but other arguments are JAX arrays.")
    call, leaves = Call.split(op, implementation, op.plain(arguments))
    if signature is not None and len(leaves) == sum(hasattr(value, "aval") for value in values):
        if len(_checked) >= MAX_SIGNATURES:
            _checked.clear()
        _checked[signature] = call
    return _jitted(op.name)(call, *map(_narrowed, leaves))


def _signature(op: Op[...], implementation: Implementation, tree: Any, values: Sequence[Any]) -> Hashable:
    """All that the checks depend on. None unless each value is a JAX array, a scalar or a dtype."""
    key = [op, implementation, tree]
    for value in values:
        if (aval := getattr(value, "aval", None)) is not None:
            key += aval.shape, aval.dtype
        elif isinstance(value, (int, float, str, type, np.dtype)):
            key += type(value), value
        else:
            return None
    return tuple(key)


@functools.cache
def _jitted(name: str) -> Any:
    def function(call: Call, *leaves: Array) -> Any:
        return call.returned(leaves, jax_sharding.explicitly(_differentiable, call, *leaves))

    function.__name__ = function.__qualname__ = name  # for jaxprs and profiles
    return jax.jit(function, static_argnums=0)


on_clear(_jitted.cache_clear)
on_clear(_checked.clear)


def _narrowed(leaf: Any) -> Any:
    """JAX's own narrowing of NumPy's int64 would wrap a huge index into range."""
    is_wide = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.int64 and not jax.config.jax_enable_x64  # type: ignore[attr-defined]
    return leaf.clip(-(2**31), 2**31 - 1) if is_wide else leaf


def _differentiable(call: Call, *leaves: Array) -> list[Array]:
    return jax_gradients.differentiable(_batchable, run, call, *jax_sharding.varying_alike(leaves))


def _batchable(call: Call, *leaves: Array) -> list[Array]:
    return jax_batching.batchable(functools.partial(jax_sharding.automatically, _bind), call, *leaves)


def _bind(call: Call, *leaves: Array) -> list[Array]:
    return _primitive.bind(*leaves, call=call)


def _bind_compiled(*leaves: Array, call: Call) -> list[Array]:
    """For a call under `jax.disable_jit`, since kernels can run only in a compiled function."""
    with jax.disable_jit(False):
        return jax.jit(_bind, static_argnums=0)(call, *leaves)


def _output_avals(*avals: Any, call: Call) -> list[Any]:
    first = avals[0]  # it says along which axes of a shard_map the outputs vary
    whole = first.sharding.update(spec=PartitionSpec())
    return [
        first.update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=whole)
        for each in call.output_types(avals)
    ]


def _lower(platform: str, *leaves: Array, call: Call) -> list[Array]:
    outputs = call.implementation.lower(platform, call, call.arguments(leaves))
    return [array.reshape(each.shape) for array, each in zip(outputs, call.output_types(leaves), strict=True)]


_primitive = Primitive("lowbit")
_primitive.multiple_results = True
_primitive.def_impl(_bind_compiled)
_primitive.def_abstract_eval(_output_avals)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_lower, _platform)), platform=_platform)
