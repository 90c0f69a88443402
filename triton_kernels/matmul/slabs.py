"""Many rows of x: decode the weights a slab at a time, and hand each slab to the vendor's matmul."""

import math

import torch

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.dequantize import LARGEST_TILE, decode_into
from lowbit.triton_kernels.matmul import cublas

SLAB_WEIGHTS = 2**27


def multiply(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    n, k = w.shape
    unit = math.lcm(128, LARGEST_TILE // math.gcd(k, LARGEST_TILE))  # slabs start on a tile of both kernels
    rows = cdiv(cdiv(n, cdiv(n * k, SLAB_WEIGHTS)), unit) * unit
    buffer, result = x.new_empty(min(rows, n), k), y if cublas.takes(y) else y.new_empty(y.shape)
    if not cublas.takes(x):
        x = x.new_empty(x.shape).copy_(x)
    if bias is not None:
        result.copy_(bias)
    for first in range(0, n, rows):
        slab = buffer[: n - first]
        decode_into(slab, w, first * k)
        cublas.multiply(x, slab, result, first, add=bias is not None)
    if result is not y:
        y.copy_(result)
