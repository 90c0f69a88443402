"""Many rows of x: decode the weights a slab of rows at a time, and pass each slab to the vendor's matmul."""

import math

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.dequantize import LARGEST_TILE, decode_into
from lowbit.triton_kernels.matmul.operands import Output
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Gemm, Plan

SLAB_WEIGHTS = 2**27


def multiply(plan: Plan, x: Buffer, w: QuantizedTensor, out: Output) -> None:
    (m, n), k, y = out.y.shape, w.shape[1], out.y
    unit = math.lcm(128, LARGEST_TILE // math.gcd(k, LARGEST_TILE))  # slabs start on a tile of both kernels
    rows = cdiv(cdiv(n, cdiv(n * k, SLAB_WEIGHTS)), unit) * unit
    decoded, result = plan.empty((min(rows, n), k), x.dtype), y if _is_row_major(y) else plan.empty(y.shape, y.dtype)
    if not _is_row_major(x):
        x = plan.copy(plan.empty(x.shape, x.dtype), x)
    if out.bias is not None:
        plan.copy(result, out.bias)
    for first in range(0, n, rows):
        slab = decoded.view((min(rows, n - first), k))
        decode_into(plan, slab, w, first * k)
        plan.steps.append(Gemm(result.view((m, slab.shape[0]), result.strides, first), x, slab, out.bias is not None))
    if result is not y:
        plan.copy(y, result)


def _is_row_major(matrix: Buffer) -> bool:
    return matrix.strides[1] == 1 and matrix.shape[1] <= matrix.strides[0] < 2**31
