"""The ops as Triton kernels, on torch tensors. CUDA tensors run compiled, CPU tensors through Triton's interpreter."""

from lowbit.triton_kernels.attention import attention, attention_partial
from lowbit.triton_kernels.dequantize import dequantize
from lowbit.triton_kernels.expert_linear import expert_linear
from lowbit.triton_kernels.linear import linear
from lowbit.triton_kernels.merge_attention import merge_attention
from lowbit.triton_kernels.quantize import quantize
from lowbit.triton_kernels.rmsnorm_rope import rmsnorm_rope
from lowbit.triton_kernels.softmax_topk import softmax_topk, softmax_topk_dense
from lowbit.triton_kernels.tail_rope import tail_rope

__all__ = [
    "attention",
    "attention_partial",
    "dequantize",
    "expert_linear",
    "linear",
    "merge_attention",
    "quantize",
    "rmsnorm_rope",
    "softmax_topk",
    "softmax_topk_dense",
    "tail_rope",
]
