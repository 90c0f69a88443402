import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lowbit import ref

SEARCHED_FORMATS = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
X = np.random.default_rng(0).standard_normal((64, 512), np.float32)

# The lower of the relative RMS errors, in percent, that ggml 0.12 makes on X with no importance and with all ones.
GGML_ERRORS = {
    "q2_k": 26.935,
    "q3_k": 14.428,
    "q4_k": 7.081,
    "q5_k": 3.522,
    "q6_k": 1.722,
    "iq4_nl": 7.471,
    "iq4_xs": 7.538,
}


def decoded(x, format, **options):
    return np.asarray(ref.dequantize(ref.quantize(x, format, **options)))


def percent_error(x, format):
    return 100 * np.linalg.norm(decoded(x, format) - x) / np.linalg.norm(x)


@pytest.mark.parametrize("format", SEARCHED_FORMATS)
def test_the_search_beats_ggml(format):
    assert percent_error(X, format) < GGML_ERRORS[format]


@pytest.mark.parametrize("format", SEARCHED_FORMATS)
def test_subnormal_scales_cost_little(format):
    assert percent_error(X * np.float32(0.002), format) < 1.1 * percent_error(X, format)


@pytest.mark.parametrize("format", SEARCHED_FORMATS)
def test_constant_and_sparse_rows_are_almost_exact(format):
    x = np.zeros_like(X)
    x[:32], x[32:, 7::256] = X[:32, :1], X[32:, :1]
    # IQ4 has no zero, and with a minimum a zero is the difference of two terms that were each rounded to float16.
    near_zero = (0.01 if "iq4" in format else 2.0**-10) * np.abs(x).max(axis=1, keepdims=True)
    assert (np.abs(decoded(x, format) - x) <= np.where(x == 0, near_zero, 0.01 * np.abs(x))).all()


@pytest.mark.parametrize("format", SEARCHED_FORMATS)
def test_importance_moves_error_away_from_its_columns(format):
    importance = np.where(np.arange(512) % 8, 1, 100).astype(np.float32)
    plain, weighted = ((decoded(X, format, importance=each) - X) ** 2 for each in (None, importance))
    assert weighted[:, ::8].mean() < 0.6 * plain[:, ::8].mean()
    assert (weighted * importance).sum() < (plain * importance).sum()


@pytest.mark.parametrize("size", [0.0, 2.0**-100, 2.0**100])
def test_only_the_ratios_of_importance_matter(size):
    errors = [np.linalg.norm(decoded(X, "q4_k", importance=np.full(512, s, np.float32)) - X) for s in (size, 1)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_bad_importance_shows_in_its_blocks(bad):
    importance = np.ones(512, np.float32)
    importance[300] = bad
    finite = np.isfinite(decoded(X, "q4_k", importance=importance))
    assert finite[:, :256].all() and not finite[:, 256:].any()


@pytest.mark.parametrize(("format", "shape"), [("q4_1", (0, 32)), ("iq4_xs", (3, 0)), ("nf4", (0,)), ("int8", ())])
def test_empty_tensors_and_scalars_keep_their_shape(format, shape):
    np.testing.assert_array_equal(decoded(np.ones(shape, np.float32), format), np.ones(shape, np.float32), strict=True)


def test_fake_quantize_gives_exact_values_and_passes_gradients_through():
    def loss(x):
        fake = ref.fake_quantize(x, "nf4")
        return (fake * X[::-1]).sum(), fake

    gradient, fake = jax.jit(jax.grad(loss, has_aux=True))(X)
    np.testing.assert_array_equal(fake, decoded(X, "nf4"))
    np.testing.assert_array_equal(gradient, X[::-1])


def test_quantize_maps_over_a_batch():
    batch = jax.vmap(lambda x: ref.fake_quantize(x, "q4_0"))(X.reshape(2, 32, 512).astype(jnp.bfloat16))
    expected = decoded(X.astype(jnp.bfloat16).astype(np.float32), "q4_0").astype(jnp.bfloat16)
    np.testing.assert_array_equal(np.asarray(batch).reshape(X.shape), expected, strict=True)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("q9_k", {}, "must be one of q4_0"),
        ("q4_0", {"nested": True}, "q4_0 takes no nested"),
        ("nf4", {"block_size": 48}, "block_size is 48"),
        ("nf4", {"code": X[0]}, r"code is float32\[512\], but must be \[16\]"),
        ("nf4", {"importance": X[0]}, "nf4 takes no importance"),
        ("iq4_nl", {"importance": X[0]}, r"importance is float32\[512\], but must be \[96\]"),
        ("q4_k", {}, "whole number of 256-weight blocks"),
    ],
)
def test_wrong_arguments_are_named(format, options, message):
    with pytest.raises(ValueError, match=message):
        ref.quantize(X[:, :96], format, **options)
