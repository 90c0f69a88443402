"""The ops as Triton kernels, on torch tensors. CUDA tensors run compiled, CPU tensors through Triton's interpreter."""

from lowbit.triton_kernels.dequantize import dequantize
from lowbit.triton_kernels.expert_linear import expert_linear
from lowbit.triton_kernels.linear import linear
from lowbit.triton_kernels.quantize import quantize

__all__ = [
    "dequantize",
    "expert_linear",
    "linear",
    "quantize",
]
