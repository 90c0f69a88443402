"""ggml's CUDA decoders, quantisers and matmul. GGML_LIBRARIES names the folder that holds libggml-cuda.so.

ggml owns its memory, so the operands go through the host and it never meets the suite's layouts or guards.
"""

import math

import numpy as np
import torch
from ggml_adapter import INT32_TYPE_ID, Ggml, block_format, floats, packed

from lowbit import QuantizedTensor
from lowbit.arrays import to_numpy, to_torch
from lowbit.conformance import Unsupported

DEVICE = "cuda"  # with NumPy arrays the suite would report a CPU, and repeat only some of the calls
CUDA_GRAPHS = False

_ggml = Ggml("cuda")


def dequantize(w: QuantizedTensor, out_dtype: torch.dtype, rows: torch.Tensor | None = None) -> torch.Tensor:
    if rows is not None:
        raise Unsupported("a choice of rows")
    every_row = np.arange(math.prod(w.shape[:-1]), dtype=np.int32)
    values = _ggml.compute("ggml_get_rows", [packed(w.map(to_numpy)), (INT32_TYPE_ID, every_row.shape, every_row)])
    return to_torch(values.view(np.float32).reshape(w.shape)).to(out_dtype)


def quantize(x: torch.Tensor, format: str, importance: torch.Tensor | None = None, **_: object) -> QuantizedTensor:
    if importance is not None:
        raise Unsupported("an importance")
    data = _ggml.compute("ggml_cast", [floats(to_numpy(x))], block_format(format).type_id)
    return QuantizedTensor.from_ggml(data, format, tuple(x.shape))


def linear(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return to_torch(_ggml.linear(to_numpy(x), w.map(to_numpy), None if bias is None else to_numpy(bias)))
