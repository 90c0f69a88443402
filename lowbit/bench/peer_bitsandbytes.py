"""bitsandbytes as a peer, on the same bytes as ours."""

import importlib.util
from typing import Any

import torch

from lowbit.tensor import QuantizedTensor

FORMATS = ("nf4", "fp4", "int8")


def can_decode(format: str) -> bool:
    return format in FORMATS and importlib.util.find_spec("bitsandbytes") is not None


def can_multiply(format: str) -> bool:
    return can_decode(format) and format != "int8"


def convert(w: QuantizedTensor) -> tuple[torch.Tensor, Any]:
    """The packed data and QuantState of a tensor with nested scales, for bfloat16 results."""
    from bitsandbytes.functional import QuantState

    arrays = w.arrays
    nested = QuantState(
        arrays["nested_absmax"], code=arrays["nested_code"], blocksize=w.nested_block_size, dtype=torch.float32
    )
    state = QuantState(
        arrays["absmax"],
        shape=torch.Size(w.shape),
        code=arrays["code"],
        blocksize=w.block_size,
        quant_type=None if w.format == "int8" else w.format,
        dtype=torch.bfloat16,
        offset=arrays["offset"][0],
        state2=nested,
    )
    return arrays["data"].view(w.shape if w.format == "int8" else (-1, 1)), state


def linear(x: torch.Tensor, converted: tuple[torch.Tensor, Any]) -> torch.Tensor:
    import bitsandbytes

    return bitsandbytes.matmul_4bit(x, converted[0].t(), converted[1])


def dequantize(converted: tuple[torch.Tensor, Any]) -> torch.Tensor:
    from bitsandbytes import functional

    decode = functional.dequantize_4bit if converted[1].quant_type else functional.dequantize_blockwise
    return decode(*converted)
