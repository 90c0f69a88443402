"""A linear layer over packed weights."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lowbit import ops
from lowbit.ref.formats import decode
from lowbit.tensor import QuantizedTensor


def formula(x: Float[Array, "*batch k"], w: Float[Array, "n k"], bias: Array | None) -> Float[Array, "*batch n"]:
    y = jnp.einsum("...k,nk->...n", x, w, precision="highest")
    return y if bias is None else y + bias.astype(y.dtype)


@ops.linear.implement("ref")
@jax.jit
def linear(x: Array, w: QuantizedTensor, bias: Array | None) -> Array:
    return formula(x.astype(jnp.float32), decode(w), bias).astype(x.dtype)
