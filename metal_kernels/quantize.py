"""Floats as packed weights, for the formats that have a closed-form rule and a kernel."""

from typing import Any

import torch

from lowbit import checks
from lowbit.arrays import cdiv
from lowbit.code_tables import DYNAMIC_MAP
from lowbit.formats import BlockFormat, TableFormat
from lowbit.metal_kernels.launch import FLOATS, LANES, Shader, common_device, simd_group_each, thread_each
from lowbit.tensor import QuantizedTensor

_QUANTIZE_BLOCKS = Shader("quantize.metal", "quantize_blocks", {"q4_0": "q4_0", "q8_0": "q8_0"}, FLOATS)
_QUANTIZE_TABLE = Shader("quantize.metal", "quantize_table", {4: "4", 8: "8"}, FLOATS)
_SORT_TABLE = Shader("quantize.metal", "sort_table")
_MEAN_OF_FINITE = Shader("quantize.metal", "mean_of_finite")


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    block_size: int | None = None,
    nested: bool = False,
    code: torch.Tensor | None = None,
    importance: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Pack `x` as `nf4`, `fp4`, `int8`, `q4_0` or `q8_0`. The arguments are those of `lowbit.ref.quantize`."""
    found, block_size = checks.quantize(x, format, block_size, nested, code, importance)
    checks.has_quantize_kernel(found.name)
    device = common_device("quantize", x=x, code=code, importance=importance)
    if isinstance(found, BlockFormat):
        return _quantize_blocks(x, found)
    code = (
        torch.tensor(found.code, device=device) if code is None else code.clone(memory_format=torch.contiguous_format)
    )
    data, absmax = _encode(x, code, found.bits, block_size)
    scales = _nest(absmax, found, block_size) if nested else {"absmax": absmax}
    return QuantizedTensor.from_codes(data, found.name, x.shape, block_size=block_size, code=code, **scales)


def _quantize_blocks(x: torch.Tensor, format: BlockFormat) -> QuantizedTensor:
    blocks = x.numel() // format.block_size
    data = x.new_empty(blocks * format.block_bytes, dtype=torch.uint8)
    _QUANTIZE_BLOCKS[format.name, x.dtype](x.contiguous(), data, **thread_each(blocks))
    return QuantizedTensor.from_ggml(data, format.name, x.shape)


def _encode(
    x: torch.Tensor, table: torch.Tensor, bits: int, block_size: int, offset: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed codes of `x - offset`, and the scale of each block."""
    ascending, codes = torch.empty_like(table), torch.empty_like(table, dtype=torch.uint8)
    _SORT_TABLE(table, ascending, codes, **thread_each(len(table)))
    data = codes.new_empty(cdiv(x.numel() * bits, 8))
    absmax = table.new_empty(cdiv(x.numel(), block_size))
    shape = [x.numel(), block_size, offset is not None]
    _QUANTIZE_TABLE[bits, x.dtype](
        x.contiguous(), offset, ascending, codes, data, absmax, shape, **simd_group_each(len(absmax))
    )
    return data, absmax


def _nest(scales: torch.Tensor, format: TableFormat, block_size: int) -> dict[str, Any]:
    """Quantises the scales as `int8`, around their mean."""
    offset, table = scales.new_empty(1), torch.tensor(DYNAMIC_MAP, device=scales.device)
    _MEAN_OF_FINITE(scales, offset, len(scales), **thread_each(LANES))
    nested_block_size = format.nested_block_size(block_size)
    absmax, nested_absmax = _encode(scales, table, 8, nested_block_size, offset)
    return {
        "absmax": absmax,
        "nested_absmax": nested_absmax,
        "nested_code": table,
        "nested_block_size": nested_block_size,
        "offset": offset,
    }
