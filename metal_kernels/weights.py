"""Binds a QuantizedTensor to the buffers that shaders/formats/weights.h declares, and names its decoder."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowbit.formats import FORMATS
from lowbit.metal_kernels.formats import struct_name, struct_source
from lowbit.metal_kernels.sources import DEFINITIONS, shader_constant
from lowbit.tensor import QuantizedTensor, array_layout

RUN = shader_constant("formats/weights.h", "RUN")
_SIDES = shader_constant("formats/weights.h", "SIDES")


class _Decoders(Mapping[str, str]):
    """The template argument for each format, those that are registered later included."""

    def __getitem__(self, name: str) -> str:
        spelling = f"Decoder<{struct_name(FORMATS[name])}>"
        if spelling not in DEFINITIONS:
            DEFINITIONS[spelling] = struct_source(FORMATS[name])
        return spelling

    def __iter__(self) -> Iterator[str]:
        return iter(FORMATS)

    def __len__(self) -> int:
        return len(FORMATS)


DECODERS = _Decoders()


def weight_buffers(w: QuantizedTensor) -> list[Any]:
    names = array_layout(w.declaration, w.shape, w.block_size, w.nested_block_size)
    arrays = [_dense_and_aligned(w.arrays[name]) for name in names]
    shifts = [size.bit_length() - 1 for size in (w.block_size, w.nested_block_size or 1)]
    return [*arrays, *[None] * (1 + _SIDES - len(arrays)), [*(1, 1, *w.shape)[-2:], *shifts]]


def _dense_and_aligned(array: torch.Tensor) -> torch.Tensor:
    """Floats that view a buffer of bytes can start anywhere."""
    array = array.contiguous()
    return array.clone() if array.data_ptr() % array.element_size() else array
