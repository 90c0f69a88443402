"""A residual connection, and the norm that follows it."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from lowbit import ops


@jax.jit
def rmsnorm(
    x: Float[Array, "*batch dim"], weight: Float[Array, " dim"], eps: float, weight_offset: float
) -> Float[Array, "*batch dim"]:
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * lax.rsqrt(mean_square + eps) * (weight_offset + weight.astype(x.dtype))


@ops.add_rmsnorm.implement("ref")
def add_rmsnorm(x: Array, update: Array | None, weight: Array, eps: float, weight_offset: float) -> tuple[Array, Array]:
    # Without the barrier, XLA may skip the rounding of a 16-bit sum that is widened again.
    total = jnp.asarray(x) if update is None else lax.optimization_barrier(jnp.add(x, update))
    return total, rmsnorm(total.astype(jnp.float32), weight, float(eps), float(weight_offset)).astype(x.dtype)
