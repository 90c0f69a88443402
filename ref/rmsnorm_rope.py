"""Gemma's preparation of queries and keys: a norm over each head, a scale, and a rotation of split halves."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Real

from lowbit import checks
from lowbit.arrays import dtype_name
from lowbit.ref.from_torch import accepts_torch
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
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        x = x * lax.rsqrt(mean_square + eps) * (weight_offset + weight.astype(x.dtype))
    re, im, rest = jnp.split(x * scale, [len(frequencies), 2 * len(frequencies)], axis=-1)

    angle = angles(positions, frequencies).astype(x.dtype)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([re * cos - im * sin, re * sin + im * cos, rest], axis=-1)


@accepts_torch
def rmsnorm_rope(
    x: Array,
    weight: Array | None,
    positions: Array,
    frequencies: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Normalise each head of `x [batch, seq, heads, dim]` unless `weight` is None, scale it, and rotate it."""
    checks.rmsnorm_rope(x, weight, positions, frequencies, eps, weight_offset, scale, out_dtype)
    numbers = float(eps), float(weight_offset), float(scale)
    y = formula(x.astype(jnp.float32), weight, positions.astype(jnp.float32), frequencies, *numbers)
    return y.astype(x.dtype if out_dtype is None else dtype_name(out_dtype))
