"""Packed weights as floats."""

import math

import torch

from lowbit import checks
from lowbit.arrays import cdiv
from lowbit.metal_kernels.launch import FLOATS, Shader, common_device, thread_each
from lowbit.metal_kernels.operands import operand
from lowbit.metal_kernels.weights import DECODERS, RUN, weight_buffers
from lowbit.tensor import QuantizedTensor
from lowbit.torch_checks import torch_dtype

_DEQUANTIZE = Shader("dequantize.metal", "dequantize", DECODERS, FLOATS)


def dequantize(
    w: QuantizedTensor, out_dtype: torch.dtype = torch.float32, *, rows: torch.Tensor | None = None
) -> torch.Tensor:
    """Decode `w`, or only the given `rows` of a matrix. An index out of range gives zeros."""
    shape = checks.dequantize(w, out_dtype, rows)
    out = torch.empty(shape, dtype=torch_dtype(out_dtype), device=common_device("dequantize", w=w, rows=rows))
    if rows is None:  # the whole tensor is row 0 of a matrix with one row
        count, n, k = 1, 1, math.prod(shape)
    else:
        rows = rows.reshape(-1)
        count, (n, k) = len(rows), w.shape
    _DEQUANTIZE[w.format, out.dtype](
        *weight_buffers(w), rows, out, [n, k, *operand(rows)], **thread_each(cdiv(k, RUN), count)
    )
    return out
