"""The activation between the matmuls of a gated MLP."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from lowbit import ops


def logit(gate: Float[Array, "..."], activation: str) -> Float[Array, "..."]:
    """Both activations are `gate · sigmoid(logit)`. Unlike GELU's usual 1 + tanh, a sigmoid does not cancel."""
    return gate if activation == "silu" else 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)


@functools.partial(jax.jit, static_argnames="activation")
def formula(gate: Float[Array, "..."], up: Float[Array, "..."], activation: str) -> Float[Array, "..."]:
    return gate / (1 + jnp.exp(-logit(gate, activation))) * up


@ops.gated_activation.implement("ref")
def gated_activation(gate: Array, up: Array, activation: str) -> Array:
    return formula(gate.astype(jnp.float32), up.astype(jnp.float32), activation).astype(gate.dtype)
