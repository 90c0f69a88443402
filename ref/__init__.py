"""The definition of each op, in JAX. The kernels are held to these."""

from lowbit.ref import pytree  # noqa: F401
from lowbit.ref.dequantize import dequantize
from lowbit.ref.expert_linear import expert_linear
from lowbit.ref.linear import linear

__all__ = [
    "dequantize",
    "expert_linear",
    "linear",
]
