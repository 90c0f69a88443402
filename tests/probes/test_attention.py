"""Faults that other attention kernels have shipped, on every backend."""

import numpy as np
import pytest

from lowbit.arrays import BFLOAT16
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import Case
from lowbit.conformance.runner import check

DTYPES = pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])


def normal(dtype, *shapes):
    return [np.random.default_rng(seed).normal(size=shape).astype(dtype) for seed, shape in enumerate(shapes)]


@DTYPES
@pytest.mark.parametrize("q_len", [1, 20])
def test_unused_cache_slots_do_not_leak(backend, dtype, q_len):
    q, k, v = normal(dtype, (2, q_len, 2, 16), (2, 128, 1, 16), (2, 128, 1, 16))
    v = v.astype(BFLOAT16).astype(dtype)  # a product may be TF32x3, which copies only 21 bits exactly
    last, outs = np.array([[0], [40]], np.int32), []
    for filler in (0, np.nan):
        k[0, 1:] = v[0, 1:] = k[1, 41:] = v[1, 41:] = filler
        outs.append(backend.attention(q, k, v, last=last))
    assert outs[0].tobytes() == outs[1].tobytes()
    assert (outs[1][0] == v[0, 0]).all()


@DTYPES
@pytest.mark.parametrize("value", [np.nan, "largest"])
def test_a_later_key_changes_no_bit_of_an_earlier_query(backend, dtype, value):
    q, k, v = normal(dtype, (1, 20, 1, 16), (1, 20, 1, 16), (1, 20, 1, 16))
    clean = backend.attention(q, k, v)
    k[:, -1] = v[:, -1] = np.nextafter(np.array(np.inf, dtype), np.array(0, dtype)) if value == "largest" else value
    assert backend.attention(q, k, v)[:, :-1].tobytes() == clean[:, :-1].tobytes()


def test_a_window_that_misses_the_first_tile(backend):
    i, zeros = np.arange(300, dtype=np.int32), np.zeros((1, 300, 1, 1), np.float32)
    out = backend.attention(zeros, zeros, zeros + i[:, None, None].astype(np.float32), first=i - 2)
    np.testing.assert_allclose(out.ravel(), [0, 0.5, *i[1:-1]], rtol=3e-7)


def test_empty_partials_and_natural_units(backend):
    q, k = np.ones((1, 1, 1, 1), np.float32), np.arange(2, dtype=np.float32).reshape(1, 2, 1, 1)
    empty = backend.attention_partial(q * np.nan, k, k, last=-1)
    merged = backend.merge_attention([empty, empty])
    assert [x.item() for x in merged] == [0, -np.inf, 0]
    partial = backend.attention_partial(q, k, k, last=1)
    merged = backend.merge_attention([merged, partial])
    assert [x.item() for x in merged] == [x.item() for x in partial]
    assert [x.item() for x in merged] == pytest.approx([0.731059, 1, 1.367879], abs=1e-6)


@DTYPES
def test_tanh_saturates(backend, dtype):
    q, k = np.full((1, 1, 1, 16), 64, dtype), np.repeat([64, -64], 16).astype(dtype).reshape(1, 2, 1, 16)
    v = np.arange(1, 33).astype(dtype).reshape(k.shape)
    out, max_logit, _ = backend.attention_partial(q, k, v, last=1, soft_cap=50)
    assert out.ravel().tolist() == list(range(1, 17))
    assert max_logit.item() == pytest.approx(50, rel=2e-7)


@pytest.mark.parametrize(
    ("dim", "v_dim", "layout"), [(72, 72, "padded"), (96, 96, "sliced"), (192, 128, "padded"), (72, 72, "permuted")]
)
def test_odd_head_sizes_in_views_of_nan(backend, dim, v_dim, layout):
    arrays = dict(zip("qkv", normal(BFLOAT16, (1, 20, 4, dim), (1, 70, 2, dim), (1, 70, 2, v_dim))))
    case = Case("attention", "", "probe", arrays, dict.fromkeys("qkv", layout), repeat=True)
    [outcome] = check(case, [load_backend(backend.name)])
    assert outcome.status == "passed", outcome.failure
