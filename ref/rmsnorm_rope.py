"""Gemma's preparation of queries and keys: a norm over each head, a scale, and a rotation of split halves."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Real

from lowbit import ops
from lowbit.ref.add_rmsnorm import rmsnorm
from lowbit.ref.tail_rope import angles


@jax.jit
def formula(
    x: Float[Array, "batch seq heads dim"],
    weight: Float[Array, " dim"] | None,
    positions: Real[Array, "*#batch seq"],
    frequencies: Float32[Array, " pairs"],
    eps: float,
    weight_offset: float,
    scale: float,
) -> Float[Array, "batch seq heads dim"]:
    if weight is not None:
        x = rmsnorm(x, weight, eps, weight_offset)
    re, im, rest = jnp.split(x * scale, [len(frequencies), 2 * len(frequencies)], axis=-1)

    angle = angles(positions, frequencies).astype(x.dtype)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([re * cos - im * sin, re * sin + im * cos, rest], axis=-1)


@ops.rmsnorm_rope.implement("ref")
def rmsnorm_rope(
    x: Array,
    weight: Array | None,
    positions: Array,
    frequencies: Array,
    eps: float,
    weight_offset: float,
    scale: float,
    out_dtype: str | None,
) -> Array:
    numbers = float(eps), float(weight_offset), float(scale)
    y = formula(x.astype(jnp.float32), weight, positions.astype(jnp.float32), frequencies, *numbers)
    return y.astype(out_dtype or x.dtype)
