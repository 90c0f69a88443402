"""The ops as Metal shaders, on torch tensors. MPS tensors run on the GPU, CPU tensors through the emulator."""

from lowbit.metal_kernels.attention import attention, attention_partial
from lowbit.metal_kernels.dequantize import dequantize
from lowbit.metal_kernels.linear import expert_linear, linear
from lowbit.metal_kernels.merge_attention import merge_attention
from lowbit.metal_kernels.quantize import quantize
from lowbit.metal_kernels.rope import rmsnorm_rope, tail_rope
from lowbit.metal_kernels.softmax_topk import softmax_topk, softmax_topk_dense
from lowbit.torch_ops import TorchOps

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

_ops = TorchOps("lowbit_metal")
attention = _ops.register(attention)
attention_partial = _ops.register(attention_partial)
dequantize = _ops.register(dequantize)
expert_linear = _ops.register(expert_linear)
linear = _ops.register(linear)
merge_attention = _ops.register(merge_attention)
quantize = _ops.register(quantize)
rmsnorm_rope = _ops.register(rmsnorm_rope)
softmax_topk = _ops.register(softmax_topk)
softmax_topk_dense = _ops.register(softmax_topk_dense)
tail_rope = _ops.register(tail_rope)
