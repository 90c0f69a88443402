import numpy as np
import pytest

from lowbit import rope_frequencies

LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192, "low_freq_factor": 4}


def test_frequencies_fall_geometrically_from_one():
    np.testing.assert_array_equal(rope_frequencies(8, 16), [1, 1 / 2, 1 / 4, 1 / 8])
    np.testing.assert_array_equal(rope_frequencies(4, 16, scaling={"type": "linear", "factor": 2}), [1 / 2, 1 / 8])
    assert rope_frequencies(0, 16).shape == (0,)


@pytest.mark.parametrize(
    ("rope_dim", "base", "scaling", "message"),
    [
        (7, 1e4, None, "rope_dim is 7, but must be even"),
        (8.0, 1e4, None, "rope_dim is 8.0, but must be an integer"),
        (8, float("nan"), None, "base is nan, but must be a finite number above 1"),
        pytest.param(8, 10**400, None, "must be a finite number", id="beyond float64"),
        (8, 1e4, "yarn", "scaling is a str"),
        (8, 1e4, {"rope_type": "dynamic"}, "'dynamic', but must be one of default, linear, yarn, llama3"),
        (8, 1e4, {"rope_type": "linear"}, r"\['factor'\] is None"),
        (8, 1e4, {"rope_type": "yarn", "factor": 4}, r"\['original_max_position_embeddings'\] is None"),
        (8, 1e4, LLAMA3 | {"high_freq_factor": 4}, r"\['high_freq_factor'\] is 4, but must be a finite number above 4"),
    ],
)
def test_a_bad_argument_is_named(rope_dim, base, scaling, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rope_frequencies(rope_dim, base, scaling=scaling)
