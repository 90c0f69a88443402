"""The ops of the suite, in the order of its reports."""

from lowbit.conformance.ops.attention import ATTENTION, ATTENTION_PARTIAL
from lowbit.conformance.ops.dequantize import DEQUANTIZE
from lowbit.conformance.ops.linear import EXPERT_LINEAR, LINEAR
from lowbit.conformance.ops.merge_attention import MERGE_ATTENTION
from lowbit.conformance.ops.quantize import QUANTIZE
from lowbit.conformance.ops.rope import RMSNORM_ROPE, TAIL_ROPE
from lowbit.conformance.ops.softmax_topk import SOFTMAX_TOPK, SOFTMAX_TOPK_DENSE

OPS = {
    op.name: op
    for op in (
        DEQUANTIZE,
        QUANTIZE,
        LINEAR,
        EXPERT_LINEAR,
        TAIL_ROPE,
        RMSNORM_ROPE,
        SOFTMAX_TOPK,
        SOFTMAX_TOPK_DENSE,
        ATTENTION,
        ATTENTION_PARTIAL,
        MERGE_ATTENTION,
    )
}
