"""The ops of the suite, in the order of its reports."""

from lowbit.conformance.ops.dequantize import DEQUANTIZE
from lowbit.conformance.ops.linear import EXPERT_LINEAR, LINEAR

OPS = {
    op.name: op
    for op in (
        DEQUANTIZE,
        LINEAR,
        EXPERT_LINEAR,
    )
}
