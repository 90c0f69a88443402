"""DeepSeek's rotary embedding, which turns adjacent channels at the end of each head."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Float32, Real

from lowbit import ops


def angles(
    positions: Real[Array, "*#batch seq"], frequencies: Float32[Array, " pairs"]
) -> Float32[Array, "*#batch seq 1 pairs"]:
    """Both roundings to float32, of the position and of the product, are part of the definition."""
    return jnp.multiply(positions.astype(jnp.float32)[..., None, None], frequencies.astype(jnp.float32))


@jax.jit
def formula(
    x: Float[Array, "batch seq heads dim"],
    positions: Real[Array, "*#batch seq"],
    frequencies: Float32[Array, " pairs"],
    inverse: bool,
) -> Float[Array, "batch seq heads dim"]:
    copied, tail = jnp.split(x, [x.shape[-1] - 2 * len(frequencies)], axis=-1)
    re, im = rearrange(tail, "b s h (pair part) -> part b s h pair", part=2)
    angle = angles(positions, frequencies).astype(x.dtype)

    # Zeroing the inputs, not the result, keeps NaN out of the gradient too.
    finite = jnp.isfinite(re) & jnp.isfinite(im) & jnp.isfinite(angle)
    re, im = jnp.where(finite, re, 0), jnp.where(finite, im, 0)
    copied, angle = (jnp.where(jnp.isfinite(value), value, 0) for value in (copied, angle))

    cos, sin = jnp.cos(angle), jnp.sin(jnp.where(inverse, -angle, angle))
    rotated = jnp.stack([re * cos - im * sin, re * sin + im * cos])
    return jnp.concatenate([copied, rearrange(rotated, "part b s h pair -> b s h (pair part)")], axis=-1)


@ops.tail_rope.implement("ref")
def tail_rope(x: Array, positions: Array, frequencies: Array, inverse: bool, out_dtype: str | None) -> Array:
    # Converting positions first keeps NumPy's int64 from being narrowed on the way in.
    y = formula(x.astype(jnp.float32), positions.astype(jnp.float32), frequencies, inverse)
    return y.astype(out_dtype or x.dtype)
