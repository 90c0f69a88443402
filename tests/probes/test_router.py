"""Faults that other routers have shipped, on every backend."""

import numpy as np
import pytest

from lowbit.arrays import BFLOAT16


def test_a_padding_row_of_nan_gives_distinct_experts(backend):
    logits = np.random.default_rng(0).normal(size=(3, 60)).astype(np.float32)
    clean = backend.softmax_topk(logits, 3)
    logits[1] = np.nan
    weights, indices = backend.softmax_topk(logits, 3)
    assert indices[1].tolist() == [59, 58, 57]
    assert np.isnan(weights[1]).all()
    np.testing.assert_array_equal(weights[::2], clean[0][::2])
    np.testing.assert_array_equal(indices[::2], np.argsort(-logits[::2])[:, :3])


@pytest.mark.parametrize(("ties", "experts"), [("last", range(383, 377, -1)), ("first", range(6))])
def test_ties_go_one_way(backend, ties, experts):
    weights, indices = backend.softmax_topk(np.zeros(384, BFLOAT16), 6, ties=ties)
    assert indices.tolist() == list(experts)
    np.testing.assert_allclose(weights, 1 / 6, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_the_ranking_of_special_values(backend, dtype):
    logits = np.array([-np.inf, 0.0, 1e-39, -0.0, np.inf, -np.nan, -1e-39, 3e38]).astype(dtype)
    assert backend.softmax_topk(logits, 8)[1].tolist() == [5, 4, 7, 2, 3, 1, 6, 0]


def test_in_place_gives_the_same_bits(kernels):
    values = np.random.default_rng(0).normal(size=(5, 12)).astype(np.float16)
    logits = kernels.put(values.copy())
    assert kernels.module.softmax_topk_dense(logits, 2, out=logits) is logits
    np.testing.assert_array_equal(logits.cpu(), kernels.softmax_topk_dense(values, 2))


def test_out_may_be_logits_but_not_a_shifted_view_of_it(kernels):
    buffer = kernels.put(np.zeros((5, 8), np.float32))
    with pytest.raises(ValueError, match="out overlaps logits"):
        kernels.module.softmax_topk_dense(buffer[:4], 2, out=buffer[1:])
