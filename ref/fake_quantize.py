"""Quantisation as a step of training."""

import jax
from jax import Array
from jaxtyping import Float

from lowbit.ref.dequantize import dequantize
from lowbit.ref.from_torch import accepts_torch
from lowbit.ref.quantize import quantize


@accepts_torch
def fake_quantize(
    x: Float[Array, "..."],
    format: str,
    *,
    block_size: int | None = None,
    nested: bool = False,
    code: Array | None = None,
    importance: Array | None = None,
) -> Float[Array, "..."]:
    """`dequantize(quantize(x, ...))` in the dtype of `x`, with the gradient of the identity."""
    w = quantize(x, format, block_size=block_size, nested=nested, code=code, importance=importance)
    return _straight_through(x, dequantize(w, x.dtype))


# The usual `x + stop_gradient(decoded - x)` would round twice more, and miss the format's values.
@jax.custom_jvp
def _straight_through(x: Array, decoded: Array) -> Array:
    return decoded


@_straight_through.defjvp
def _tangent_of_x(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _straight_through(*primals), tangents[0]
