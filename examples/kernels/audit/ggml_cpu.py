"""ggml's C decoders, quantisers and CPU matmul. GGML_LIBRARIES names the folder that holds libggml-cpu.so."""

import ctypes
import math
import os
from pathlib import Path

import numpy as np

from lowbit import QuantizedTensor
from lowbit.conformance import Unsupported
from lowbit.formats import BLOCK_FORMATS

ARRAYS = "numpy"
FLOAT32_TYPE_ID = 0


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_ggml = ctypes.CDLL(str(Path(os.environ["GGML_LIBRARIES"], "libggml-cpu.so")))
_ggml.ggml_cpu_init()


def dequantize(w, out_dtype, rows=None):
    if rows is not None:
        raise Unsupported("a choice of rows")
    name, values = _format(w.format).name, np.empty(w.shape, np.float32)
    _call(f"dequantize_row_{name.replace('_k', '_K')}", np.ascontiguousarray(w.arrays["data"]), values, values.size)
    with np.errstate(all="ignore"):
        return values.astype(out_dtype)


def quantize(x, format, importance=None, **_):
    found, values = _format(format), np.ascontiguousarray(x, np.float32)
    data = np.zeros(x.size // found.block_size * found.block_bytes, np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    _call("ggml_quantize_chunk", found.type_id, values, data, 0, math.prod(x.shape[:-1]), x.shape[-1], weights)
    return QuantizedTensor.from_ggml(data, format, x.shape)


def linear(x, w, bias=None):
    found, (n, k), m = _format(w.format), w.shape, math.prod(x.shape[:-1])
    if 0 in (m, n, k):
        raise Unsupported("an empty dimension")
    context = _call("ggml_init", _InitParams(64 << 20, None, False))
    try:
        weights = _tensor(context, found.type_id, k, np.ascontiguousarray(w.arrays["data"]))
        inputs = _tensor(context, FLOAT32_TYPE_ID, k, np.ascontiguousarray(x, np.float32).reshape(m, k))
        product, graph = _call("ggml_mul_mat", context, weights, inputs), _call("ggml_new_graph", context)
        _call("ggml_build_forward_expand", graph, product)
        _call("ggml_graph_compute_with_ctx", context, graph, 1)
        y = np.empty((*x.shape[:-1], n), np.float32)
        ctypes.memmove(y.ctypes.data, _call("ggml_get_data", product), y.nbytes)
    finally:
        _call("ggml_free", context)
    with np.errstate(all="ignore"):
        return (y if bias is None else y + bias.astype(np.float32)).astype(x.dtype)


def _format(name):
    if name not in BLOCK_FORMATS:
        raise Unsupported("a bitsandbytes format")
    return BLOCK_FORMATS[name]


def _tensor(context, type_id, k, rows):
    tensor = _call("ggml_new_tensor_2d", context, type_id, k, len(rows))
    ctypes.memmove(_call("ggml_get_data", tensor), rows.ctypes.data, rows.nbytes)
    return tensor


def _call(name, *arguments):
    """Integers, addresses and results all travel in 64-bit registers."""
    function = getattr(_ggml, name)
    function.restype = ctypes.c_int64
    words = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments]
    return function(*(ctypes.c_int64(word) if isinstance(word, int) else word for word in words))
