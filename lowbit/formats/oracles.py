"""Decoders that know nothing of the declarations. All backends share those, so a wrong one would fool them together."""

import math
from typing import Any

import numpy as np


def gguf_package(w: Any) -> np.ndarray:
    import gguf

    if not math.prod(w.shape):
        return np.zeros(w.shape, np.float32)
    return gguf.quants.dequantize(w.arrays["data"], gguf.GGMLQuantizationType[w.format.upper()])


def bitsandbytes_formula(w: Any) -> np.ndarray:
    """The library is optional, so this is its formula. The tests hold it to the library itself."""
    codes, scales, count = w.arrays["data"], w.arrays["absmax"], math.prod(w.shape)
    if len(w.arrays["code"]) == 16:
        codes = np.stack([codes >> 4, codes & 15], axis=1).ravel()
    if w.nested_block_size:
        second_level = w.arrays["nested_absmax"].repeat(w.nested_block_size)[: len(scales)]
        scales = w.arrays["nested_code"][scales] * second_level + w.arrays["offset"]
    return (w.arrays["code"][codes[:count]] * scales.repeat(w.block_size)[:count]).reshape(w.shape)
