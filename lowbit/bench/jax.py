"""The kernels on JAX arrays: a chain of layers beside the dense matmul, and each op beside `jax.numpy`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from lowbit import triton_kernels as tk
from lowbit.arrays import dtype_name
from lowbit.bench import ops
from lowbit.bench.results import OURS, Options, Row, WrongResult, counted
from lowbit.bench.timing import require_near, wall_us
from lowbit.bench.weights import cold_copies, random_weights
from lowbit.conformance.case import arrays_in, map_arrays
from lowbit.conformance.ops import OPS

FORMAT, ROWS, SHAPE = "q4_k", (1, 16), (14336, 4096)
LAYERS, CALLS, RUNS = 64, 8, 10
DENSE, NUMPY = "dense bfloat16", "jax.numpy"
CHAIN = "chain"
CASES = [CHAIN, *ops.CASES]


def run(options: Options) -> Iterator[Row]:
    if jax.default_backend() != "gpu":
        raise WrongResult('JAX finds no GPU. Install its CUDA plugin, as in pip install "jax[cuda13]".')
    names = options.groups or CASES
    if CHAIN in names:
        for case in itertools.product(options.formats or [FORMAT], options.shapes or [SHAPE], options.rows or ROWS):
            yield from against_dense(*case)
    for call in ops.calls([name for name in names if name != CHAIN], options):
        yield from against_numpy(call)


def against_dense(format: str, shape: tuple[int, int], rows: int) -> Iterator[Row]:
    """A chain of layers with a tanh after each. It rotates through more weights than the L2 cache holds."""
    packed = map_arrays(_to_jax, cold_copies(random_weights(format, shape)))
    dense = [tk.dequantize(w, jnp.bfloat16) for w in packed]
    x, k = jax.random.normal(jax.random.key(0), (rows, shape[1]), jnp.bfloat16), shape[1]
    got, expected = map(torch.from_dlpack, (tk.linear(x, packed[0]), x @ dense[0].T))
    require_near("linear on JAX", got, expected, ops.TOLERANCE)

    @functools.partial(jax.jit, static_argnums=0)
    def chain(layer: Callable[..., Any], x: Any, weights: Sequence[Any]) -> Any:
        for w in itertools.islice(itertools.cycle(weights), LAYERS):
            y = layer(x, w)
            x = jnp.tanh(y[:, :k] if shape[0] >= k else jnp.pad(y, ((0, 0), (0, k - shape[0]))))
        return x

    calls = {OURS: lambda: chain(tk.linear, x, packed), DENSE: lambda: chain(_dense_layer, x, dense)}
    times = {name: wall_us(call, RUNS, wait=jax.block_until_ready) / LAYERS for name, call in calls.items()}
    yield Row("linear in JAX", f"{format}, {counted(rows, 'row')}", "{}×{}".format(*shape), times, batch=rows)


def against_numpy(call: ops.Call) -> Iterator[Row]:
    """A jitted function makes CALLS calls, each with inputs and results of its own."""
    mutates, plain = OPS[call.name].definition.mutates, _PLAIN.get(call.plain) or _reference(call.plain)
    sides = {OURS: _on_jax(getattr(tk, call.name), call.arguments), NUMPY: _on_jax(plain, call.dense)}
    got, expected = (arrays_in(function(**arrays))[0] for function, arrays in sides.values())
    if call.name != "write_pages" and jnp.issubdtype(expected.dtype, jnp.floating):
        got, expected = map(torch.from_dlpack, (got[..., : expected.shape[-1]], expected))
        require_near(f"{call.name} on JAX", got, expected, ops.TOLERANCE)

    def eager_us(function: Callable[..., Any], arrays: dict[str, Any]) -> float:
        return wall_us(lambda: function(**arrays), wait=jax.block_until_ready)

    def jitted_us(function: Callable[..., Any], arrays: dict[str, Any]) -> float:
        copies = [jax.tree.map(jnp.copy, arrays) for _ in range(CALLS)]
        written = [{name: each.pop(name) for name in mutates} for each in copies]

        @functools.partial(jax.jit, donate_argnums=1)
        def calls(read: list[Any], written: list[Any]) -> Any:
            results = [arrays_in(function(**each, **own)) for each, own in zip(read, written)]
            kept = len(results[0]) - len(mutates)
            return [each[:kept] for each in results], [dict(zip(mutates, each[kept:])) for each in results]

        def once() -> Any:
            results, written[:] = calls(copies, written)
            return results, written

        return wall_us(once, RUNS, wait=jax.block_until_ready) / CALLS

    for title, measure in {"eager JAX": eager_us, "jitted JAX": jitted_us}.items():
        yield call.row(title, {side: measure(*each) for side, each in sides.items()})


def _on_jax(function: Callable[..., Any], given: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function with its options bound, and its arrays."""
    options = {key: value for key, value in given.items() if not arrays_in(value)}
    options |= {key: dtype_name(value) for key, value in options.items() if isinstance(value, torch.dtype)}
    arrays = {key: map_arrays(_to_jax, value) for key, value in given.items() if key not in options}
    return functools.partial(function, **options), arrays


def _reference(name: str) -> Callable[..., Any]:
    """Its `jax.numpy` alone, without the checks."""
    op = OPS[name].definition
    defaults = {key: each.default for key, each in op.signature.parameters.items() if key in op.names}
    return lambda **given: op.implementations["ref"](*(defaults | given).values())


def _experts(x: Any, w: Any, experts: Any) -> Any:
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=len(w))
    products = jax.lax.ragged_dot(x[order // experts.shape[1]], w.mT, sizes)
    return products[jnp.argsort(order)].reshape(*experts.shape, -1)


# Where the reference is not what a user would write, since it decodes weights or takes one query at a time.
_PLAIN: dict[str, Callable[..., Any]] = {
    "linear": lambda x, w, **_: jnp.inner(x, w),
    "joint_linear": lambda x, weights, **_: [jnp.inner(x, w) for w in weights],
    "expert_linear": _experts,
    "attention": lambda q, k, v, **_: jax.nn.dot_product_attention(q, k, v),
    "read_pages": lambda pool, table, **_: jax.lax.collapse(pool[table], 1, 3),
    "write_pages": lambda k, v, keys, values, slots, **_: (keys.at[:, slots[0]].set(k), values.at[:, slots[0]].set(v)),
}


def _dense_layer(x: Any, w: Any) -> Any:
    return jax.lax.optimization_barrier(x @ w.T)  # or XLA would skip the columns that the chain drops


def _to_jax(tensor: torch.Tensor) -> Any:
    torch.cuda.synchronize()
    return jnp.from_dlpack((tensor.int() if tensor.dtype == torch.int64 else tensor).contiguous()).copy()
