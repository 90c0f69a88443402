"""Mixture-of-experts routing: the k largest logits of each row, and their softmax weights."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Integer

from lowbit import ops


def rank(logits: Float[Array, "*rows experts"]) -> Integer[Array, "*rows experts"]:
    """Integers in the order NaN > +Inf > finite > −Inf, with −0 = +0.

    Comparing floats would flush subnormals, and on a GPU `top_k` misplaces a NaN among 1024 of them.
    """
    bits = lax.bitcast_convert_type(logits, f"int{8 * logits.dtype.itemsize}")
    largest = jnp.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(logits), largest, jnp.where(bits < 0, -(bits & largest), bits))


@functools.partial(jax.jit, static_argnames=("k", "ties", "renormalize"))
def formula(
    logits: Float[Array, "*rows experts"], k: int, ties: str, renormalize: bool
) -> tuple[Float[Array, "*rows k"], Int32[Array, "*rows k"]]:
    if ties == "first":  # as top_k has it
        _, indices = lax.top_k(rank(logits), k)
    else:
        _, from_the_end = lax.top_k(jnp.flip(rank(logits), axis=-1), k)
        indices = logits.shape[-1] - 1 - from_the_end
    if renormalize:
        return jax.nn.softmax(jnp.take_along_axis(logits, indices, axis=-1)), indices
    return jnp.take_along_axis(jax.nn.softmax(logits), indices, axis=-1), indices


@functools.partial(jax.jit, static_argnames=("k", "ties", "renormalize"))
def dense_formula(
    logits: Float[Array, "*rows experts"], k: int, ties: str, renormalize: bool
) -> Float[Array, "*rows experts"]:
    weights, indices = formula(logits, k, ties, renormalize)
    return jnp.put_along_axis(jnp.zeros_like(logits), indices, weights, axis=-1, inplace=False)


@ops.softmax_topk.implement("ref")
def softmax_topk(logits: Array, k: int, ties: str, renormalize: bool) -> tuple[Array, Array]:
    return formula(logits.astype(jnp.float32), k, ties, bool(renormalize))


@ops.softmax_topk_dense.implement("ref")
def softmax_topk_dense(logits: Array, k: int, ties: str, renormalize: bool) -> Array:
    return dense_formula(logits.astype(jnp.float32), k, ties, bool(renormalize)).astype(logits.dtype)
