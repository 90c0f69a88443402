"""Faults that other rotary embeddings have shipped, on every backend."""

import numpy as np
import pytest

from lowbit import rope_frequencies
from lowbit.arrays import BFLOAT16


@pytest.fixture(params=["tail_rope", "rmsnorm_rope"])
def rotate(request, backend):
    if request.param == "tail_rope":
        return backend.tail_rope
    return lambda x, *arguments, **named: backend.rmsnorm_rope(x, None, *arguments, **named)


def test_large_angles_are_accurate(rotate):
    x = np.array([1, 0, 1, 0], BFLOAT16).reshape(1, 2, 1, 2)
    out = rotate(x, np.array([257, 131_071], np.int32), np.ones(1, np.float32), out_dtype="float32")
    np.testing.assert_allclose(out.ravel(), [0.819306, -0.573357, -0.817983, -0.575242], rtol=0, atol=1e-6)


def test_one_token_is_rotated_in_every_sequence(rotate):
    x = np.ones((3, 1, 4, 64), np.float32)
    out = rotate(x, np.array([5], np.int32), np.ones(32, np.float32))
    np.testing.assert_array_equal(out, np.broadcast_to(out[0], out.shape))
    np.testing.assert_allclose(np.unique(out), [np.sin(5) + np.cos(5), np.cos(5) - np.sin(5)], rtol=1e-6)


@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_partial_rotation_leaves_the_other_channels(backend, tokens):
    if tokens == 8192 and (backend.name, backend.device) == ("triton", "cpu"):
        pytest.skip("too slow to interpret; 64 tokens take the same path")
    x = np.random.default_rng(0).normal(size=(1, tokens, 2, 128)).astype(np.float32)
    positions, frequencies = np.arange(1, tokens + 1, dtype=np.int32), rope_frequencies(64, 10_000)
    out = backend.rmsnorm_rope(x, None, positions, frequencies)
    angle = (positions.astype(np.float32)[:, None, None] * frequencies).astype(np.float64)
    turned = (x[..., :32] + 1j * x[..., 32:64]) * np.exp(1j * angle)
    np.testing.assert_allclose(out[..., :32] + 1j * out[..., 32:64], turned, rtol=2e-6)
    np.testing.assert_array_equal(out[..., 64:], x[..., 64:])


def test_tail_rope_sanitises_its_inputs_and_not_its_result(backend):
    x = np.array([np.nan, 1e6, np.inf, 1, 2, 3, 4, 5], np.float32).reshape(1, 1, 1, 8)
    out = backend.tail_rope(x, np.array([1], np.int32), np.array([0, np.inf, 0], np.float32), out_dtype="float16")
    assert out.ravel().tolist() == [0, np.inf, 0, 0, 0, 0, 4, 5]
