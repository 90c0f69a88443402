"""Joins attention over disjoint sets of keys into attention over their union."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from einops import reduce
from jaxtyping import Array, Float

from lowbit import ops


@jax.jit
def formula(
    outs: Float[Array, "parts batch q_len heads v_dim"],
    max_logits: Float[Array, "parts batch q_len heads"],
    exp_sums: Float[Array, "parts batch q_len heads"],
) -> tuple[Array, Array, Array]:
    max_logit = max_logits.max(axis=0)
    empty = max_logit == -jnp.inf
    weights = exp_sums * jnp.exp(max_logits - jnp.where(empty, 0, max_logit))
    exp_sum = weights.sum(axis=0)
    # XLA divides by way of a reciprocal, which would move a partial that is merged with empty ones alone.
    shares = jnp.where(weights == exp_sum, 1, weights / jnp.where(empty, 1, exp_sum))
    return reduce(shares[..., None] * outs, "parts ... -> ...", "sum"), max_logit, exp_sum


@ops.merge_attention.implement("ref")
def merge_attention(partials: Sequence[Sequence[Array]]) -> tuple[Array, Array, Array]:
    return formula(*(jnp.stack(field) for field in zip(*partials)))
