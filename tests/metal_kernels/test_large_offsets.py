"""Offsets beyond 2^32 elements. The buffers are sparse files, of which only a few rows are touched."""

import mmap
import tempfile

import pytest
import torch

from lowbit import QuantizedTensor
from lowbit import metal_kernels as mk


def untouched(count, dtype):
    with tempfile.TemporaryFile() as sparse:
        sparse.truncate(count * dtype.itemsize)
        return torch.frombuffer(mmap.mmap(sparse.fileno(), 0), dtype=dtype)


def spread(x):
    """`x` with its first axis stretched over 2^32 elements."""
    stride = 2**32 // (len(x) - 1) // 4 * 4 + 4  # aligned, or the launchers would copy it
    return untouched(stride * (len(x) - 1) + x.numel(), x.dtype).as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x)


def caches(x):
    """Far apart too, if the sequences of `x` are."""
    return [-x if x.is_contiguous() else spread(-x) for _ in "kv"]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


@pytest.mark.parametrize("rows", [3, 33])
def test_rows_of_x_and_out_far_apart(rows):
    x, w = normal(rows, 32), mk.quantize(normal(4, 32), "q8_0")
    assert mk.linear(spread(x), w, out=spread(normal(rows, 4))).equal(mk.linear(x, w))


def test_a_last_expert_beyond_2_to_the_32_weights():
    last, n_experts = mk.quantize(normal(1, 2, 32), "q8_0"), 2**26 + 1
    data = untouched(n_experts * last.nbytes, torch.uint8)
    data[-last.nbytes :] = last.arrays["data"].flatten()
    x, experts = normal(3, 32), torch.zeros(3, 1, dtype=torch.int64)
    stack, matrix = (QuantizedTensor.from_ggml(data, "q8_0", s) for s in ((n_experts, 2, 32), (2 * n_experts, 32)))
    assert mk.expert_linear(x, stack, experts + n_experts - 1).equal(mk.expert_linear(x, last, experts))
    assert mk.dequantize(matrix, rows=torch.tensor(2 * n_experts - 1)).equal(mk.dequantize(last)[0, 1])


@pytest.mark.parametrize(
    "op",
    [
        lambda x: mk.tail_rope(x, torch.arange(9), torch.ones(2)),
        lambda x: mk.rmsnorm_rope(x, torch.ones(8), torch.arange(9), torch.ones(2)),
        lambda x: mk.rope_into_cache(x, x, x, *caches(x), torch.arange(9), torch.arange(9), torch.ones(2))[1],
        lambda x: mk.add_rmsnorm(x[:, 0, 0], x[:, 1, 0], torch.ones(8))[1],
        lambda x: mk.gated_activation(x[:, 0, 0], x[:, 1, 0]),
        lambda x: mk.softmax_topk_dense(x[:, 0, 0], 2),
        lambda x: mk.attention(x, x, x),
        lambda x: mk.attention(x[:, :1], x, x),
    ],
)
def test_sequences_far_apart(op):
    x = normal(3, 9, 2, 8)
    assert op(spread(x)).equal(op(x))
