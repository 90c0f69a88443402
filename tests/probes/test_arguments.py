"""Every backend refuses the same calls with the same words."""

import re

import numpy as np
import pytest

from lowbit import QuantizedTensor

X, POSITIONS, FREQUENCIES = np.zeros((2, 3, 4, 8), np.float32), np.zeros(3, np.int32), np.zeros(2, np.float32)
PARTIAL = X, X[..., 0], X[..., 0]
W = QuantizedTensor.from_ggml(np.zeros(36, np.uint8), "q4_0", (2, 32))

REFUSED = [
    ("tail_rope", (X[0], POSITIONS, FREQUENCIES), {}, "x is float32[3, 4, 8], but must be [batch, seq, heads, dim]"),
    ("tail_rope", (X, POSITIONS[:2], FREQUENCIES), {}, "positions is int32[2], but must broadcast to [batch, seq]"),
    ("tail_rope", (X, X[..., 0, 0], FREQUENCIES), {}, "positions is float32[2, 3], but must be int32, int64 or uint32"),
    ("tail_rope", (X, POSITIONS, np.zeros(5, np.float32)), {}, "5 frequencies rotate 10 channels"),
    ("tail_rope", (X, POSITIONS, FREQUENCIES), {"out_dtype": "int8"}, "out_dtype is int8"),
    ("rmsnorm_rope", (X, FREQUENCIES, POSITIONS, FREQUENCIES), {}, "weight is float32[2], but must be [8]"),
    ("rmsnorm_rope", (X, None, POSITIONS, FREQUENCIES), {"eps": -1.0}, "eps is -1.0, but must be finite and at least"),
    ("softmax_topk", (X, 9), {}, "k is 9, but must be from 1 to the number of experts, 8"),
    ("softmax_topk", (X, 2.0), {}, "k is 2.0, but must be an integer"),
    ("softmax_topk", (np.zeros(1025, np.float16), 2), {}, "logits is float16[1025], but its last axis must be 1 to"),
    ("softmax_topk_dense", (X, 2), {"ties": "any"}, "ties is 'any', but must be 'first' or 'last'"),
    ("attention", (X, X[:, :, :3], X[:, :, :3]), {}, "q has 4 heads, but that must be a multiple of k's 3"),
    ("attention", (X, X, X.astype(np.float16)), {}, "k is float32[2, 3, 4, 8] and v is float16[2, 3, 4, 8]"),
    ("attention", (X, X, X), {"first": POSITIONS[:2]}, "first is int32[2], but must broadcast to [batch, q_len]"),
    ("attention", (X, X, X), {"soft_cap": -1}, "soft_cap is -1, but must be finite and at least 0"),
    ("attention", (X, X, X), {"soft_cap": 3e38}, "soft_cap is 3e+38, but its magnitude must be at most 1e+30"),
    ("attention", (X, X, X), {"soft_cap": 1e-50}, "soft_cap is 1e-50, but must be 0 or at least 1e-30"),
    ("attention", (X, X, X), {"first": 1.5}, "first is a float, but must be an integer or an integer array"),
    ("attention", (X, X, X), {"scale": 10**400}, "scale is 1000"),
    ("dequantize", (W, [1, 2]), {}, "out_dtype is a list, but must be float32, float16 or bfloat16"),
    ("dequantize", (W, POSITIONS), {}, "out_dtype is int32[3], but must be float32, float16 or bfloat16"),
    ("dequantize", (W,), {"rows": 3}, "rows is an int, but must be an array of int32"),
    ("attention", 3 * (np.zeros((1, 1, 1, 513), np.float16),), {}, "dim is 513 and v_dim is 513"),
    ("attention_partial", (X, X, X), {"last": None}, "last is None, but must be an integer or an integer array"),
    ("merge_attention", ([],), {}, "partials is empty"),
    ("merge_attention", (PARTIAL,), {}, "partials[0] must be the (out, max_logit, exp_sum)"),
    ("merge_attention", ([PARTIAL, [x[:1] for x in PARTIAL]],), {}, "out of partials[1] is float32[1, 3, 4, 8]"),
]


@pytest.mark.parametrize(("op", "arguments", "named", "message"), REFUSED, ids=[row[3] for row in REFUSED])
def test_a_bad_argument_is_named(backend, op, arguments, named, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{op}: {message}")):
        getattr(backend, op)(*arguments, **named)


def test_a_numpy_scalar_is_a_number_to_the_kernels_and_never_an_array(kernels):
    x, w, ops = kernels.put(X), kernels.put(W), kernels.module
    assert ops.attention(x + 1, x, x + 2, first=np.int64(0), scale=np.float32(2)).eq(2).all()
    for call in (
        lambda: ops.quantize(np.float32(1), "nf4"),
        lambda: ops.dequantize(w, rows=np.int64(1)),
        lambda: ops.tail_rope(x, np.int64(1), kernels.put(FREQUENCIES)),
    ):
        with pytest.raises(TypeError, match="must hold a torch tensor"):
            call()
