"""Low-bit LLM kernels. The backends are `lowbit.ref`, `lowbit.triton_kernels` and `lowbit.metal_kernels`."""

from lowbit.formats import FORMATS
from lowbit.io import load_bitsandbytes, load_gguf, save_gguf
from lowbit.rope import rope_frequencies
from lowbit.tensor import QuantizedTensor

__all__ = ["FORMATS", "QuantizedTensor", "load_bitsandbytes", "load_gguf", "rope_frequencies", "save_gguf"]
