"""float32 steps that round as IEEE 754 says. XLA takes shortcuts with each, and a quantiser's bytes would show them."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

SMALLEST_NORMAL = 2.0**-126
SMALLEST_HALF = 2.0**-24


def rounded(product: Array) -> Array:
    """The same number, but a sum can no longer fuse with the multiplication that made it and skip its rounding.

    XLA may fuse this multiplication instead, which is exact.
    """
    return jnp.sign(product) * jnp.abs(product)


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """`a / b`, correctly rounded. XLA multiplies by the reciprocal of a constant, and approximates on a GPU."""
    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))
    (remainder, a_exponent), (divisor, b_exponent) = _significand_and_exponent(a), _significand_and_exponent(b)
    quotient = jnp.zeros_like(remainder)
    for _ in range(4):  # long division, in digits of 7 bits so that it fits int32
        digit, remainder = lax.div(remainder << 7, divisor), lax.rem(remainder << 7, divisor)
        quotient = (quotient << 7) + digit
    # The lowest bit records a remainder, which is all that the conversion needs to round correctly.
    significand, exponent = _significand_and_exponent((quotient | (remainder != 0)).astype(jnp.float32))
    exponent += a_exponent - b_exponent - 28
    magnitude = lax.bitcast_convert_type((exponent - 1 << 23) + significand, jnp.float32)
    normal = [(biased > 0) & (biased < 255) for biased in (a_exponent, b_exponent, exponent)]
    return jnp.where(normal[0] & normal[1] & normal[2], jnp.sign(a) * jnp.sign(b) * magnitude, a / b)


def reciprocal_or_zero(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < SMALLEST_NORMAL, 0, divide(1, x))


def round_to_half(x: Array) -> Array:
    """The nearest float16, as a float32. XLA may drop a pair of casts, and `reduce_precision` flushes subnormals."""
    subnormal = jnp.round(x / SMALLEST_HALF) * SMALLEST_HALF
    return jnp.where(jnp.abs(x) < 2.0**-14, subnormal, lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10))


def _significand_and_exponent(x: Array) -> tuple[Array, Array]:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits & 2**23 - 1 | 2**23, bits >> 23 & 255
