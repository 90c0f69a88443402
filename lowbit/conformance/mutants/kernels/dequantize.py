"""`dequantize` for the bitsandbytes formats and four of GGML's."""

import math

import numpy as np

from lowbit.conformance.backends import Unsupported
from lowbit.formats import codebooks
from lowbit.tensor import QuantizedTensor


def dequantize(w: QuantizedTensor, out_dtype: np.dtype, rows: np.ndarray | None = None) -> np.ndarray:
    values = (_table(w) if w.declaration.flat else _blocks(w)).reshape(w.shape)
    if rows is not None:
        inside = (rows >= 0) & (rows < len(values))
        values = np.where(inside[..., None], values[rows.clip(0, len(values) - 1)], 0)
    return values.astype(out_dtype)


def _table(w: QuantizedTensor) -> np.ndarray:
    data, code, scales = w.arrays["data"], w.arrays["code"], w.arrays["absmax"]
    if w.nested_block_size:
        second_level = w.arrays["nested_absmax"][np.arange(len(scales)) // w.nested_block_size]
        scales = w.arrays["nested_code"][scales] * second_level + w.arrays["offset"]
    codes = data if w.format == "int8" else np.stack([data >> 4, data & 15], axis=1).ravel()
    element = np.arange(math.prod(w.shape))
    return code[codes[element]] * scales[element // w.block_size]


def _blocks(w: QuantizedTensor) -> np.ndarray:
    if w.format not in ("q4_0", "q8_0", "q5_k", "mxfp4"):
        raise Unsupported(f"no decoder for {w.format}")
    blocks = w.arrays["data"].flatten().view(_layout(w))
    qs = blocks["qs"]
    nibbles = np.hstack([qs & 15, qs >> 4])
    if w.format == "mxfp4":
        scale = np.ldexp(np.float32(1), blocks["e"].astype(np.int32) - 128)
        return codebooks.MXFP4[nibbles].astype(np.float32) * scale
    d = blocks["d"].astype(np.float32)
    if w.format == "q5_k":
        return _q5_k(d, blocks["m"].astype(np.float32), blocks["s"], blocks["qh"], qs)
    return d * (qs if w.format == "q8_0" else nibbles.astype(np.int8) - 8)


def _q5_k(d: np.ndarray, m: np.ndarray, s: np.ndarray, qh: np.ndarray, qs: np.ndarray) -> np.ndarray:
    scales = np.hstack([s[:, :4] & 63, s[:, 8:] & 15 | s[:, :4] >> 6 << 4])
    minima = np.hstack([s[:, 4:8] & 63, s[:, 8:] >> 4 | s[:, 4:8] >> 6 << 4])
    low = np.stack([qs[:, 32 * (group // 2) :][:, :32] >> 4 * (group % 2) & 15 for group in range(8)], axis=1)
    high = np.stack([qh >> group & 1 for group in range(8)], axis=1)
    return (d * scales)[..., None] * (low | high << 4) - (m * minima)[..., None]


def _layout(w: QuantizedTensor) -> np.dtype:
    signed = "i1" if w.format == "q8_0" else "u1"
    fields = w.declaration.fields.items()
    return np.dtype([(name, ("<f2", 1) if name in ("d", "m") else (signed, size)) for name, size in fields])
