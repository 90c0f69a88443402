"""bitsandbytes' quantisers, decoders and 4-bit matmul, on the CPU."""

import bitsandbytes
import torch
from bitsandbytes import functional

from lowbit import QuantizedTensor
from lowbit.conformance import Unsupported

DEVICE = "cpu"


def dequantize(w, out_dtype, rows=None):
    if rows is not None:
        raise Unsupported("a choice of rows")
    state = _state(w, out_dtype)
    if w.format == "int8":
        return functional.dequantize_blockwise(w.arrays["data"].view(w.shape), state)
    return functional.dequantize_4bit(w.arrays["data"][:, None], state)


def quantize(x, format, block_size=64, nested=False, code=None, **_):
    _require(format, x.shape, code)
    if format == "int8":
        if x.is_cuda and block_size < 64:
            raise Unsupported("an int8 block below 64")
        packed = functional.quantize_blockwise(x, code, blocksize=block_size, nested=nested)
    else:
        packed = functional.quantize_4bit(x, blocksize=block_size, compress_statistics=nested, quant_type=format)
    return QuantizedTensor.from_bitsandbytes(*packed)


def linear(x, w, bias=None):
    if w.format == "int8" or w.nested_block_size not in (None, 256) or (bias is not None and bias.dtype != x.dtype):
        raise Unsupported("int8, a second-level block other than 256, or a bias of another dtype")
    state = _state(w, x.dtype)
    return bitsandbytes.matmul_4bit(x, w.arrays["data"][:, None], state, bias=bias)


def _require(format, shape, code):
    if format not in ("nf4", "fp4", "int8"):
        raise Unsupported("a GGML format")
    if 0 in shape:
        raise Unsupported("an empty dimension")
    if format != "int8" and code is not None and not torch.equal(code.cpu(), functional.get_4bit_type(format, "cpu")):
        raise Unsupported("a 4-bit table of one's own")


def _state(w, dtype):
    arrays, nested = w.arrays, {}
    _require(w.format, w.shape, arrays.get("code"))
    if w.nested_block_size:
        second_level = functional.QuantState(
            arrays["nested_absmax"], code=arrays["nested_code"], blocksize=w.nested_block_size, dtype=torch.float32
        )
        nested = {"state2": second_level, "offset": arrays["offset"][0]}
    return functional.QuantState(
        arrays["absmax"], torch.Size(w.shape), arrays["code"], w.block_size, w.format, dtype, **nested
    )
