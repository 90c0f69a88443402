"""Low-bit LLM kernels. The backends are `lowbit.ref`, `lowbit.triton_kernels` and `lowbit.metal_kernels`."""

from lowbit.formats import FORMATS
from lowbit.tensor import QuantizedTensor

__all__ = ["FORMATS", "QuantizedTensor"]
