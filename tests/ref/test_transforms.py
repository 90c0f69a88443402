"""The references under `jax.jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import lowbit
from lowbit import ref

ROPE = np.array([0, 7, 1000]), lowbit.rope_frequencies(4, 100)
CALLS = {
    "tail_rope": lambda x: ref.tail_rope(x, *ROPE),
    "rmsnorm_rope": lambda x: ref.rmsnorm_rope(x, x[0, 0, 0], *ROPE, weight_offset=1),
    "rope_into_cache": lambda x: sum(ref.rope_into_cache(x, x, -x, x, x, np.array([2, -1, 0]), *ROPE)),
    "add_rmsnorm": lambda x: ref.add_rmsnorm(x, x[::-1], x[0, 0, 0])[1],
    "gated_activation": lambda x: ref.gated_activation(x, x[::-1], "gelu_tanh"),
    "softmax_topk": lambda x: ref.softmax_topk(x, 3)[0],
    "softmax_topk_dense": lambda x: ref.softmax_topk_dense(x, 3, renormalize=False),
    "attention": lambda x: ref.attention(x, x[:, :, :1], x[:, :, 1:], soft_cap=3.0),
    "merge_attention": lambda x: ref.merge_attention([(y, y[..., 0], 1 + y[..., 1] ** 2) for y in (x, -x)])[0],
}


@pytest.mark.parametrize("op", CALLS)
def test_transforms(op):
    call = CALLS[op]
    xs = jax.random.normal(jax.random.key(0), (2, 2, 3, 2, 6))
    np.testing.assert_allclose(jax.jit(jax.vmap(call))(xs), [call(x) for x in xs], rtol=1e-5, atol=1e-6)
    check_grads(jax.jit(call), (xs[0],), order=1, modes=["rev"], eps=1e-3)


def test_sanitised_values_have_no_gradient():
    x = jnp.array([jnp.nan, 1, jnp.inf, 2, 3, 4]).reshape(1, 1, 1, 6)
    gradient = jax.grad(lambda x: ref.tail_rope(x, np.array([0]), ROPE[1]).sum())(x)
    np.testing.assert_array_equal(gradient.ravel(), [0, 1, 0, 0, 1, 1])
