"""Faults that other projects' matmuls have had, on every backend and in every range of rows."""

import numpy as np
import pytest
import torch

from lowbit import QuantizedTensor
from lowbit.arrays import BFLOAT16

every_regime = pytest.mark.parametrize("m", [1, 3, 70, 130])


def q8_0(codes, scale):
    """With one scale throughout, or one for each block."""
    blocks = np.asarray(codes, np.int8).reshape(-1, 32).view(np.uint8)
    scales = np.broadcast_to(np.asarray(scale, np.float16).reshape(-1, 1), (len(blocks), 1)).copy().view(np.uint8)
    return QuantizedTensor.from_ggml(np.hstack([scales, blocks]), "q8_0", np.shape(codes))


def q4_0_of_ones(n, k, scale):
    block = np.frombuffer(np.float16(scale).tobytes() + bytes([0x99] * 16), np.uint8)
    return QuantizedTensor.from_ggml(np.tile(block, n * k // 32), "q4_0", (n, k))


def small_integers(*shape):
    return np.random.default_rng([len(shape), *shape]).integers(-1, 2, shape)


@every_regime
@pytest.mark.parametrize("n", [1, 4, 33, 96])
def test_every_column_is_written_and_nothing_beside_them(backend, m, n):
    codes, x = small_integers(n, 32), small_integers(m, 32).astype(np.float16)
    if backend.device is None:
        np.testing.assert_array_equal(backend.linear(x, q8_0(codes, 1)), x @ codes.T)
        return
    buffer = torch.full((m, n + 8), 7, dtype=torch.float16, device=backend.device)
    backend.module.linear(backend.put(x), backend.put(q8_0(codes, 1)), out=buffer[:, 3 : 3 + n])
    np.testing.assert_array_equal(buffer.cpu(), np.pad(x @ codes.T, [(0, 0), (3, 5)], constant_values=7))


@every_regime
@pytest.mark.parametrize("k", [32, 96, 1056])
def test_a_nan_scale_in_the_last_row_spoils_only_its_column(backend, m, k):
    codes, x, scales = small_integers(3, k), small_integers(m, k).astype(np.float16), np.ones((3, k // 32))
    scales[2, 0] = np.nan
    y = backend.linear(x, q8_0(codes, scales))
    np.testing.assert_array_equal(y[:, :2], x @ codes[:2].T)
    assert not np.isfinite(y[:, 2]).any()


@every_regime
@pytest.mark.parametrize("k", [23, 1040])
def test_a_nan_scale_spoils_only_the_rows_that_its_block_covers(backend, m, k):
    absmax = np.ones(-(-4 * k // 32), np.float32)
    absmax[-1] = np.nan
    ones = QuantizedTensor.from_codes(np.full(2 * k, 0xFF, np.uint8), "nf4", (4, k), absmax=absmax, block_size=32)
    x, spoilt = small_integers(m, k).astype(np.float16), (len(absmax) - 1) * 32 // k
    y = backend.linear(x, ones)
    np.testing.assert_array_equal(y[:, :spoilt], np.tile(x.sum(axis=1, keepdims=True), spoilt))
    assert not np.isfinite(y[:, spoilt:]).any()


@every_regime
@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [(np.float16, 60000, 3750), (np.float32, 1e6, 62500), (BFLOAT16, 2.0**122, 2.0**118)],
)
def test_no_partial_sum_overflows_when_the_result_fits(backend, m, dtype, value, expected):
    y = backend.linear(np.full((m, 64), value, dtype), q4_0_of_ones(2, 64, 2**-10))
    np.testing.assert_array_equal(y.astype(np.float64), np.full((m, 2), expected))


@every_regime
def test_the_bias_is_added_before_the_one_rounding(backend, m):
    x = np.zeros((m, 2304), BFLOAT16)
    x[:, :257] = 1  # their sum lies between two bfloat16 values
    y = backend.linear(x, q4_0_of_ones(4, 2304, 1), np.full(4, -256, BFLOAT16))
    np.testing.assert_array_equal(y.astype(np.float64), np.ones((m, 4)))


@every_regime
def test_float32_is_not_tf32_whatever_torch_is_told(backend, m):
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        y = backend.linear(np.full((m, 64), 1 + 2**-12, np.float32), q4_0_of_ones(64, 64, 1))
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    np.testing.assert_array_equal(y, np.full((m, 64), 64.015625))


@pytest.mark.parametrize("tokens", [1, 70])
def test_repeated_and_absent_experts(backend, tokens):
    codes, x = small_integers(4, 5, 64), small_integers(tokens, 64).astype(np.float16)
    y = backend.expert_linear(x, q8_0(codes, 1), np.tile(np.int32([2, 2, -1, 4]), (tokens, 1)))
    chosen = x @ codes[2].T
    np.testing.assert_array_equal(y, np.stack([chosen, chosen, 0 * chosen, 0 * chosen], axis=1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((1, 64), np.float32)}, ValueError, r"64 features \(shape \[1, 64\]\).*shape \[64, 128\]"),
        ({"x": np.ones((1, 128), np.int32)}, TypeError, r"x is int32\[1, 128\], but must be float32"),
        ({"bias": np.ones(128, np.float32)}, ValueError, r"bias is float32\[128\], but must be \[64\]"),
        ({"w": np.ones((64, 128), np.float32)}, TypeError, "w is a dense float32.*must be a QuantizedTensor"),
        ({"w": q8_0(np.ones((2, 64, 128)), 1)}, ValueError, r"must be \[out_features, in_features\]"),
    ],
)
def test_a_wrong_argument_is_named(backend, change, error, message):
    with pytest.raises(error, match=message):
        backend.linear(**{"x": np.ones((1, 128), np.float32), "w": q4_0_of_ones(64, 128, 1)} | change)


def test_mismatched_devices_are_named(kernels):
    w, x = q4_0_of_ones(2, 32, 1), torch.ones(1, 32, device=kernels.device)
    with pytest.raises(ValueError, match=f"w is on meta, but x is on {kernels.device}"):
        kernels.module.linear(x, w.to("meta"))
    with pytest.raises(TypeError, match=r"w holds a ndarray.*Use w.to\(device\)"):
        kernels.module.linear(x, w)


def test_out_may_share_a_buffer_with_x_but_no_element(kernels):
    w, buffer = kernels.put(q4_0_of_ones(2, 32, 1)), torch.ones(3, 34, device=kernels.device)
    with pytest.raises(ValueError, match="out overlaps x"):
        kernels.module.linear(buffer[:, :32], w, out=buffer[:, 31:33])
    with pytest.raises(ValueError, match="out is broadcast"):
        kernels.module.linear(buffer[:, :32], w, out=buffer.new_empty(1, 2).expand(3, 2))
    kernels.module.linear(buffer[:, :32], w, out=buffer[:, 32:])
    assert buffer.tolist() == [[1] * 32 + [32, 32]] * 3


def test_an_out_whose_leading_axes_have_no_common_stride_is_filled(kernels):
    codes, x = small_integers(4, 32), small_integers(2, 3, 32).astype(np.float32)
    buffer = torch.full((2, 4, 4), 7.0, device=kernels.device)
    kernels.module.linear(kernels.put(x), kernels.put(q8_0(codes, 1)), out=buffer[:, :3])
    np.testing.assert_array_equal(buffer.cpu(), np.pad(x @ codes.T, [(0, 0), (0, 1), (0, 0)], constant_values=7))
