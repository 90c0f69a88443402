"""A `dequantize` for q4_0 in Metal, on torch tensors. It runs on a Mac's GPU, and elsewhere in lowbit's emulator.

lowbit conform --backend examples/kernels/metal_dequantize.py
"""

import torch

from lowbit import QuantizedTensor
from lowbit.conformance import Unsupported
from lowbit.metal_kernels import emulator

DEVICE = "mps" if torch.backends.mps.is_available() else "cpu"

SOURCE = """
#include <metal_stdlib>
using namespace metal;

// A block is a half scale and 16 bytes. Their low nibbles are the first 16 weights, and their high ones the rest.
kernel void q4_0(device float* out, device const uchar* data, uint i [[thread_position_in_grid]]) {
  device const uchar* block = data + ulong(i / 32) * 18;
  const float scale = float(as_type<half>(ushort(block[0] | block[1] << 8)));
  out[i] = scale * float((block[2 + i % 16] >> (i & 16 ? 4 : 0) & 15) - 8);
}
"""
_library = (torch.mps.compile_shader if DEVICE == "mps" else emulator.compile_shader)(SOURCE)


def dequantize(w: QuantizedTensor, out_dtype: torch.dtype, rows: torch.Tensor | None = None) -> torch.Tensor:
    if w.format != "q4_0" or rows is not None:
        raise Unsupported("only whole q4_0 tensors")
    out = torch.empty(w.shape, device=DEVICE)
    if out.numel():
        _library.q4_0(out, w.arrays["data"].contiguous(), threads=out.numel())
    return out.to(out_dtype)
