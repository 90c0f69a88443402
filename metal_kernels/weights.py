"""Binds a QuantizedTensor to the buffers that shaders/formats/weights.h declares."""

from typing import Any

import torch

from lowbit.formats import BLOCK_FORMATS, TABLE_FORMATS
from lowbit.metal_kernels.sources import shader_constant
from lowbit.tensor import ARRAY_NAMES, QuantizedTensor

RUN = shader_constant("formats/weights.h", "RUN")
DECODERS = {
    **{name: f"Ggml<{name}>" for name in BLOCK_FORMATS},
    **{name: f"Table<{table.bits}>" for name, table in TABLE_FORMATS.items()},
}


def weight_buffers(w: QuantizedTensor) -> list[Any]:
    arrays = [_dense_and_aligned(w.arrays[name], w.format) if name in w.arrays else None for name in ARRAY_NAMES]
    return [*arrays, [size.bit_length() - 1 for size in (w.block_size, w.nested_block_size or 1)]]


def _dense_and_aligned(array: torch.Tensor, format: str) -> torch.Tensor:
    """A view of bytes can start anywhere, but the scales in it are read as halves or floats."""
    array = array.contiguous()
    alignment = array.element_size()
    if format in BLOCK_FORMATS:
        layout = BLOCK_FORMATS[format].layout
        alignment = max(layout[field].alignment for field in layout.names or ())
    return array.clone() if array.data_ptr() % alignment else array
