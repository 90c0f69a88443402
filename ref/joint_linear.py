"""Several linear layers that read the same input, such as Q, K and V."""

from collections.abc import Sequence
from itertools import zip_longest

import jax.numpy as jnp
from jax import Array

from lowbit import ops
from lowbit.ref.linear import linear
from lowbit.tensor import QuantizedTensor


@ops.joint_linear.implement("ref")
def joint_linear(x: Array, weights: Sequence[QuantizedTensor], biases: Sequence[Array] | None) -> Array:
    return jnp.concatenate([linear(x, w, bias) for w, bias in zip_longest(weights, biases or ())], axis=-1)
