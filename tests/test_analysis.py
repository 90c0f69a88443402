import jax.numpy as jnp
import matplotlib.pyplot as plt
import ml_dtypes
import numpy as np
import pytest
import torch

from lowbit import QuantizedTensor
from lowbit.analysis import bits_per_weight, panels, plot_lines, print_table, relative_error, round_to, ulp_distance
from lowbit.arrays import FLOATS

Q4_0 = QuantizedTensor.from_ggml(np.zeros(36, np.uint8), "q4_0", [2, 32])


def test_relative_error_mixes_frameworks_and_reduces_the_axes_given():
    actual = torch.tensor([[3.0, 5.0], [0.0, 0.0], [1.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    exact = jnp.array([[3.0, 4.0], [0.0, 0.0], [0.0, 0.0]])
    assert relative_error(actual, exact) == pytest.approx(2**0.5 / 5)
    assert relative_error(actual, exact, axis=1).tolist() == [0.2, 0, np.inf]
    assert np.isnan(relative_error(np.array([np.nan]), np.ones(1)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_neighbouring_floats_are_one_ulp_apart(dtype):
    limits = ml_dtypes.finfo(dtype)
    x = np.array([0, limits.smallest_subnormal, limits.tiny, 1, 1.5, 1000], dtype)
    above = (x.view(f"u{x.itemsize}") + 1).view(dtype)
    assert (ulp_distance(above, x) == 1).all()
    assert (ulp_distance(-above, -x) == 1).all()


def test_a_non_finite_value_is_near_only_its_like():
    values = np.array([np.nan, np.inf, -np.inf, 1], np.float32)
    distances = ulp_distance(*np.meshgrid(values, values))
    np.testing.assert_array_equal(distances, np.where(np.eye(4), 0, np.inf))


@pytest.mark.parametrize("dtype", FLOATS)
def test_round_to_agrees_with_a_cast_from_float32(dtype):
    x = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32).view(np.float32)
    x = np.append(x[~np.isnan(x)], np.float32([np.nan, np.inf, -np.inf, 0, 65519, 65520, 257, 259]))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(round_to(x, dtype), x.astype(dtype).astype(np.float64))


def test_round_to_rounds_once():
    assert round_to(np.array(1 + 2**-8 + 2**-40), torch.bfloat16) == 1 + 2**-7


def test_bits_per_weight_counts_the_scales():
    assert bits_per_weight(Q4_0) == 4.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: relative_error(np.ones((2, 1)), np.ones(2)), r"actual has shape \[2, 1\], but exact has \[2\]"),
        (lambda: ulp_distance(np.ones(2), np.ones(2)), "the dtype of actual is float64, but must be one of"),
        (lambda: relative_error(Q4_0, np.ones((2, 32))), "actual is QuantizedTensor.*Use dequantize"),
        (lambda: round_to(np.ones(2), np.int8), "dtype is int8"),
        (lambda: bits_per_weight(QuantizedTensor.from_ggml(np.zeros(0, np.uint8), "q4_0", [0, 32])), "no weights"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_table_is_aligned_and_may_have_gaps(capsys):
    print_table({"nf4": {"error": jnp.float32(1 / 3), "count": 12345}, "q5_k": {"count": 7}}, "format")
    assert capsys.readouterr().out.splitlines() == [
        "format   error  count",
        "nf4     0.3333  12345",
        "q5_k                7",
    ]


def test_a_table_prints_any_frameworks_scalars_as_numbers(capsys):
    print_table({"row": {"a": torch.tensor(1 / 3).bfloat16(), "b": torch.tensor(3), "c": np.arange(2.0), "d": None}})
    assert capsys.readouterr().out.splitlines()[1] == "row  0.334  3  [0. 1.]  None"


def test_lines_are_labelled_and_settings_override_the_log_scales():
    _, axes = panels(2)
    plot_lines(axes, [1, 2], {"a": torch.tensor([3.0, 4.0], requires_grad=True)}, xscale="linear")
    assert (axes.get_xscale(), axes.get_yscale()) == ("linear", "log")
    assert [(line.get_label(), line.get_xydata().tolist()) for line in axes.lines] == [("a", [[1, 3], [2, 4]])]
    plt.close(axes.figure)
