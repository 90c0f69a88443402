"""All that lies between the Q, K and V projections and attention."""

import jax.numpy as jnp
from jax import Array

from lowbit import ops
from lowbit.ref.indices import narrow
from lowbit.ref.rmsnorm_rope import rmsnorm_rope


def written(cache: Array, new: Array, slots: Array) -> Array:
    """`cache[b, slots[b, s]] = new[b, s]`, where the slot is in range."""
    if not cache.size:
        return jnp.asarray(cache)
    sequence, slots = jnp.arange(len(cache))[:, None], jnp.broadcast_to(narrow(slots), new.shape[:2])
    return jnp.asarray(cache).at[sequence, slots].set(new, mode="drop", wrap_negative_indices=False)


@ops.rope_into_cache.implement("ref")
def rope_into_cache(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    slots: Array,
    positions: Array,
    frequencies: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    eps: float,
    weight_offset: float,
    scale: float,
) -> tuple[Array, Array, Array]:
    q, k = (
        rmsnorm_rope(x, weight, positions, frequencies, eps=eps, weight_offset=weight_offset, scale=scale)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return q, written(keys, k, slots), written(values, v, slots)
