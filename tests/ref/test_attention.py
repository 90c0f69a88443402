import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from lowbit import ref
from lowbit.ref.attention import formula


def inputs(q_len=9, kv_len=14, dtype=np.float32):
    shapes = (2, q_len, 6, 8), (2, kv_len, 2, 8), (2, kv_len, 2, 5)
    return [np.random.default_rng(seed).normal(size=shape).astype(dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("window", [None, 4])
def test_values_and_gradients_are_sdpas_in_float64(window):
    arrays = inputs(dtype=np.float64)
    last = np.arange(5, 14)
    first = last * 0 if window is None else last - window + 1
    mask = torch.tensor((first[:, None] <= np.arange(14)) & (np.arange(14) <= last[:, None]))
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), mask, enable_gqa=True)
    expected.sin().sum().backward()

    with jax.enable_x64():
        out, pull_back = jax.vjp(lambda *x: formula(*x, first=None if window is None else first)[0], *arrays)
        np.testing.assert_allclose(out, expected.detach().transpose(1, 2), rtol=0, atol=1e-14)
        for gradient, tensor in zip(pull_back(jnp.cos(out)), tensors):
            np.testing.assert_allclose(gradient, tensor.grad, rtol=0, atol=1e-13)


def test_masked_nan_reaches_no_gradient():
    q, k, v = inputs()
    last = np.arange(-1, 8)  # the first query sees nothing, and no query sees key 8
    gradients = jax.grad(lambda *x: ref.attention(*x, last=last, soft_cap=2.0).sum(), (0, 1, 2))
    clean = gradients(q, k, v)
    q[:, 0] = k[:, 8:] = v[:, 8:] = np.nan
    for actual, expected in zip(gradients(q, k, v), clean):
        assert np.isfinite(actual).all() and actual.any()
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["forward", "backward"])
def test_memory_is_linear_in_the_length(transform):
    x = jax.ShapeDtypeStruct((1, 2**15, 1, 8), jnp.float32)
    compiled = jax.jit(transform(lambda x: ref.attention(x, x, x).sum())).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 4 * x.size  # the scores would take 4096 times x


def test_merged_tiles_give_the_whole_and_its_gradient():
    q, k, v = inputs()

    def tiled(q):
        last = np.arange(5, 14)
        tiles = [ref.attention_partial(q, k[:, j : j + 7], v[:, j : j + 7], last=last - j) for j in (7, 0)]
        return ref.merge_attention(tiles)[0]

    for transform in (lambda f: f, lambda f: jax.grad(lambda q: jnp.sin(f(q)).sum())):
        whole = transform(lambda q: ref.attention(q, k, v))(q)
        np.testing.assert_allclose(jax.jit(transform(tiled))(q), whole, rtol=0, atol=2e-6)
