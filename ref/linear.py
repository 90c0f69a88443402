"""A linear layer over packed weights."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lowbit import checks
from lowbit.ref.formats import decode
from lowbit.ref.from_torch import accepts_torch
from lowbit.tensor import QuantizedTensor


def formula(x: Float[Array, "*batch k"], w: Float[Array, "n k"], bias: Array | None) -> Float[Array, "*batch n"]:
    y = jnp.einsum("...k,nk->...n", x, w, precision="highest")
    return y if bias is None else y + bias.astype(y.dtype)


@accepts_torch
def linear(x: Float[Array, "*batch k"], w: QuantizedTensor, bias: Array | None = None) -> Float[Array, "*batch n"]:
    """`x · dequantize(w)ᵀ + bias` in the dtype of `x`, for `w` of shape `[n, k]`."""
    checks.linear(x, w, bias)
    return _linear(x, w, bias)


@jax.jit
def _linear(x: Array, w: QuantizedTensor, bias: Array | None) -> Array:
    return formula(x.astype(jnp.float32), decode(w), bias).astype(x.dtype)
