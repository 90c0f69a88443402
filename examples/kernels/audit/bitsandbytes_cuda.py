"""bitsandbytes' quantisers, decoders and 4-bit matmul, on CUDA."""

from bitsandbytes_ops import dequantize, linear, quantize

__all__ = ["dequantize", "linear", "quantize"]

DEVICE = "cuda"
CUDA_GRAPHS = False  # the adapter reads the code table on the host
