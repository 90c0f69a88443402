"""Mixture-of-experts routing: the k largest logits of each row, and their softmax weights."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Integer

from lowbit import checks


def rank(logits: Float[Array, "*rows experts"]) -> Integer[Array, "*rows experts"]:
    """Integers in the order NaN > +Inf > finite > −Inf, with −0 = +0. Comparing floats would flush subnormals."""
    bits = lax.bitcast_convert_type(logits, f"int{8 * logits.dtype.itemsize}")
    largest = jnp.iinfo(bits.dtype).max
    return jnp.where(jnp.isnan(logits), largest, jnp.where(bits < 0, -(bits & largest), bits))


@partial(jax.jit, static_argnames=("k", "ties", "renormalize"))
def formula(
    logits: Float[Array, "*rows experts"], k: int, ties: str, renormalize: bool
) -> tuple[Float[Array, "*rows k"], Int32[Array, "*rows k"]]:
    # A stable sort leaves equals in the order of their indices, and a flip reverses that.
    order = jnp.flip(jnp.argsort(rank(logits)), axis=-1) if ties == "last" else jnp.argsort(-rank(logits))
    indices = order[..., :k].astype(jnp.int32)
    if renormalize:
        return jax.nn.softmax(jnp.take_along_axis(logits, indices, axis=-1)), indices
    return jnp.take_along_axis(jax.nn.softmax(logits), indices, axis=-1), indices


@partial(jax.jit, static_argnames=("k", "ties", "renormalize"))
def dense_formula(
    logits: Float[Array, "*rows experts"], k: int, ties: str, renormalize: bool
) -> Float[Array, "*rows experts"]:
    weights, indices = formula(logits, k, ties, renormalize)
    return jnp.put_along_axis(jnp.zeros_like(logits), indices, weights, axis=-1, inplace=False)


def softmax_topk(logits: Array, k: int, *, ties: str = "last", renormalize: bool = True) -> tuple[Array, Array]:
    """The float32 weights and int32 indices of each row's `k` best experts, best first."""
    checks.softmax_topk(logits, k, ties)
    return formula(logits.astype(jnp.float32), k, ties, renormalize)


def softmax_topk_dense(logits: Array, k: int, *, ties: str = "last", renormalize: bool = True) -> Array:
    """The weights of `softmax_topk` scattered into zeros, in the shape and dtype of `logits`."""
    checks.softmax_topk_dense(logits, k, ties)
    return dense_formula(logits.astype(jnp.float32), k, ties, renormalize).astype(logits.dtype)
