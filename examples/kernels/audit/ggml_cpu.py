"""ggml's C decoders, quantisers and CPU matmul. GGML_LIBRARIES names the folder that holds libggml-cpu.so."""

import ctypes
import math

import numpy as np
from ggml_adapter import Ggml, block_format

from lowbit import QuantizedTensor
from lowbit.conformance import Unsupported

ARRAYS = "numpy"

_ggml = Ggml("cpu")
_ggml.call("ggml_cpu_init")
linear = _ggml.linear


def dequantize(w: QuantizedTensor, out_dtype: np.dtype, rows: np.ndarray | None = None) -> np.ndarray:
    if rows is not None:
        raise Unsupported("a choice of rows")
    name, values = block_format(w.format).name.replace("_k", "_K"), np.empty(w.shape, np.float32)
    _ggml.call(f"dequantize_row_{name}", np.ascontiguousarray(w.arrays["data"]), values, values.size)
    return values.astype(out_dtype)


def quantize(x: np.ndarray, format: str, importance: np.ndarray | None = None, **_: object) -> QuantizedTensor:
    found, values = block_format(format), np.ascontiguousarray(x, np.float32)
    if importance is None and _ggml.call("ggml_quantize_requires_imatrix", found.type_id, result=ctypes.c_bool):
        raise Unsupported("this format without an importance")
    data = np.zeros(x.size // found.block_size * found.block_bytes, np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    _ggml.call("ggml_quantize_chunk", found.type_id, values, data, 0, math.prod(x.shape[:-1]), x.shape[-1], weights)
    return QuantizedTensor.from_ggml(data, format, x.shape)
