"""A `linear` for q8_0 weights in Triton, on torch tensors. Without a GPU, the suite interprets the launch.

lowbit conform --backend examples/kernels/triton_linear.py
"""

import math

import torch
import triton
import triton.language as tl

from lowbit import QuantizedTensor
from lowbit.conformance import Unsupported

TILE = 32
BLOCK_SIZE, BLOCK_BYTES = tl.constexpr(32), tl.constexpr(34)  # a float16 scale, then 32 signed bytes


def linear(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if w.format != "q8_0":
        raise Unsupported("only q8_0")
    (n, k), m, data = w.shape, math.prod(x.shape[:-1]), w.arrays["data"].contiguous()
    rows, y = x.reshape(m, k).contiguous(), x.new_empty((*x.shape[:-1], n))
    bias = None if bias is None else bias.contiguous()
    grid = (triton.cdiv(m, TILE) * triton.cdiv(n, TILE),)
    _linear[grid](rows, data, bias, y, m, n, k, TILE=TILE)
    return y


@triton.jit
def _linear(x, data, bias, y, m, n, k, TILE: tl.constexpr):
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, TILE)
    row, column = (
        tile // across * TILE + tl.arange(0, TILE)[:, None],
        tile % across * TILE + tl.arange(0, TILE)[None, :],
    )
    i = tl.arange(0, BLOCK_SIZE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for block in range(k // BLOCK_SIZE):
        start = data + (column * (k // BLOCK_SIZE) + block) * BLOCK_BYTES
        # A byte at a time, since a block may lie at an odd address.
        low, high = tl.load(start, column < n, 0).to(tl.uint16), tl.load(start + 1, column < n, 0).to(tl.uint16)
        scale = (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        codes = tl.load(start + 2 + i[:, None], column < n, 0).to(tl.int8, bitcast=True).to(tl.float32)
        inputs = tl.load(x + row * k + block * BLOCK_SIZE + i[None, :], row < m, 0.0).to(tl.float32)
        total += tl.dot(inputs, codes * scale, input_precision="ieee")  # the default, TF32, fails the suite
    if bias is not None:
        total += tl.load(bias + column, column < n, 0.0).to(tl.float32)
    tl.store(y + row * n + column, total, (row < m) & (column < n))
