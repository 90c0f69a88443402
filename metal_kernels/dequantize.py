"""Packed weights as floats."""

import torch

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, Shader, thread_each
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.weights import DECODERS, RUN, weight_buffers
from lowbit.tensor import QuantizedTensor

_DEQUANTIZE = Shader("dequantize.metal", "dequantize", DECODERS, FLOATS)


@ops.dequantize.implement("metal")
def dequantize(out: torch.Tensor, w: QuantizedTensor, out_dtype: str, rows: torch.Tensor | None) -> None:
    if rows is None:  # the whole tensor is row 0 of a matrix with one row
        count, n, k = 1, 1, out.numel()
    else:
        rows = rows.reshape(-1)
        count, (n, k) = len(rows), w.shape
    _DEQUANTIZE[w.format, out.dtype](
        *weight_buffers(w), rows, out, [n, k, *operand(rows)], **thread_each(cdiv(k, RUN), count)
    )
