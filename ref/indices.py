"""Indexing in which every index out of range, negative ones included, gives zeros."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Integer


def take_or_zero(array: Array, indices: Integer[Array, "..."]) -> Array:
    """`array[indices]`, with zeros for an index outside `0..len(array) − 1`."""
    if not array.size:
        return jnp.zeros((*indices.shape, *array.shape[1:]), array.dtype)
    return jnp.asarray(array).at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def narrow(indices: Integer[Array, "..."]) -> Integer[Array, "..."]:
    """As int32. JAX's own narrowing of NumPy's int64 would wrap a huge index into range."""
    if indices.dtype.itemsize == 8 or indices.dtype == np.uint32:
        indices = indices.clip(None if indices.dtype == np.uint32 else -1, 2**31 - 1)
    return indices.astype(np.int32)
