"""The closed-form quantisers. Every rounding is the reference's, so that the codes are too."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.formats import TABLE_FORMATS, BlockFormat, TableFormat, find_format
from lowbit.ops.quantize import has_quantize_kernel
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.launch import launch

TILE = 2048  # weights per program, unless one block is more


@ops.quantize.implement("triton")
def quantize(
    w: QuantizedTensor, x: torch.Tensor, format: str, block_size: int | None, nested: bool, code: Any, importance: Any
) -> None:
    has_quantize_kernel(w.format)
    for name, array in _quantize(x, find_format(format, "quantize"), w.block_size, nested, code).arrays.items():
        w.arrays[name].copy_(array)


def _quantize(x: torch.Tensor, found: Any, block_size: int, nested: bool, code: Any) -> QuantizedTensor:
    x = x.detach().contiguous()
    if isinstance(found, BlockFormat):
        return _quantize_blocks(x, found)
    data, absmax, code = _quantize_table(x, found, block_size, code)
    scales = _nest(absmax, found.nested_block_size(block_size)) if nested else {"absmax": absmax}
    return QuantizedTensor.from_codes(data, found.name, x.shape, block_size=block_size, code=code, **scales)


def _quantize_blocks(x: torch.Tensor, format: BlockFormat) -> QuantizedTensor:
    blocks = x.numel() // format.block_size
    data = x.new_empty(blocks * format.block_bytes, dtype=torch.uint8)
    launch(
        _block_kernel,
        (cdiv(x.numel(), TILE),),
        x.device,
        x,
        data,
        blocks,
        FORMAT=format.name,
        BLOCK_BYTES=format.block_bytes,
        BLOCKS=TILE // format.block_size,
        enable_fp_fusion=False,  # x·r + 8.5 rounds twice
    )
    return QuantizedTensor.from_ggml(data, format.name, x.shape)


def _quantize_table(
    x: torch.Tensor, format: TableFormat, block_size: int, code: torch.Tensor | None, offset: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The packed codes of `x − offset`, the scales, and a copy of the table."""
    entries, count, device = 2**format.bits, x.numel(), x.device
    source = _default_table(format.name, device) if code is None else code.detach().contiguous()
    table, midpoints = source.new_empty(entries), source.new_empty(entries)
    order = source.new_empty(entries, dtype=torch.uint8)
    launch(_sort_kernel, (entries // 16,), device, source, table, midpoints, order, ENTRIES=entries, CHUNK=16)

    data = x.new_empty(cdiv(count * format.bits, 8), dtype=torch.uint8)
    absmax = source.new_empty(cdiv(count, block_size))
    blocks = cdiv(TILE, block_size)
    arguments = (x, offset, midpoints, order, data, absmax, count)
    grid = (cdiv(len(absmax), blocks),)
    launch(_table_kernel, grid, device, *arguments, BITS=format.bits, BLOCK_SIZE=block_size, BLOCKS=blocks)
    return data, absmax, table


def _nest(absmax: torch.Tensor, block_size: int) -> dict[str, Any]:
    offset = absmax.new_empty(1)
    launch(_finite_mean_kernel, (1,), absmax.device, absmax, offset, len(absmax), TILE=4 * TILE, num_warps=16)
    parts = _quantize_table(absmax, TABLE_FORMATS["int8"], block_size, None, offset)
    return dict(zip(("absmax", "nested_absmax", "nested_code"), parts), nested_block_size=block_size, offset=offset)


@functools.cache
def _default_table(format: str, device: torch.device) -> torch.Tensor:
    """Cached because a copy from the host would make every call wait, and cannot be captured in a CUDA graph."""
    return torch.tensor(TABLE_FORMATS[format].code, device=device)


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Integers that order as |x| does, with NaN above Inf. A maximum of the floats would skip a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _largest_magnitude(x: tl.tensor) -> tl.tensor:
    return tl.max(_magnitude_bits(x), axis=1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def _reciprocal_or_zero(x: tl.tensor) -> tl.tensor:
    is_normal = _magnitude_bits(x) >= 1 << 23
    return tl.where(is_normal, tl.div_rn(tl.full(x.shape, 1, tl.float32), x), 0)


@triton.jit
def _block_kernel(
    x_pointer: tl.tensor,
    data: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Both formats are a float16 scale followed by the codes of 32 weights."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    i, inside = tl.arange(0, 32)[None, :], block < blocks
    x = tl.load(x_pointer + block * 32 + i, inside, other=0).to(tl.float32)
    absmax = _largest_magnitude(x)

    if FORMAT == "q4_0":
        first = tl.min(tl.where(_magnitude_bits(x) == _magnitude_bits(absmax), i, 32), axis=1, keep_dims=True)
        scale = tl.sum(tl.where(i == first, x, 0), axis=1, keep_dims=True) * -0.125
        codes = tl.minimum((x * _reciprocal_or_zero(scale) + 8.5).to(tl.int32), 15)
        low, high = tl.split(tl.permute(tl.reshape(codes, (BLOCKS, 2, 16)), (0, 2, 1)))
        packed = low | high << 4
    else:
        scale = tl.div_rn(absmax, tl.full(absmax.shape, 127, tl.float32))
        # Doubling is exact, so this rounds halves away from zero and nothing else up.
        magnitude = ((2 * tl.abs(x * _reciprocal_or_zero(scale))).to(tl.int32) + 1) >> 1
        packed = tl.where(x < 0, -magnitude, magnitude)

    start = data + block * BLOCK_BYTES
    tl.store(start.to(tl.pointer_type(tl.float16)), scale.to(tl.float16), inside)
    tl.store(start + 2 + tl.arange(0, BLOCK_BYTES - 2)[None, :], packed.to(tl.uint8), inside)


@triton.jit
def _sort_kernel(
    source: tl.tensor,
    table: tl.tensor,
    midpoints: tl.tensor,
    order: tl.tensor,
    ENTRIES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Copy a table, and list by increasing value each entry's index and the midpoint between it and the next."""
    index, other = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.arange(0, ENTRIES)[None, :]
    value, others = tl.load(source + index), tl.load(source + other)
    tl.store(table + index, value)
    # A NaN compares with nothing, and would leave a place in the order unwritten.
    value, others = tl.where(value == value, value, math.inf), tl.where(others == others, others, math.inf)
    later = (others > value[:, None]) | (others == value[:, None]) & (other > index[:, None])
    place = ENTRIES - 1 - tl.sum(later.to(tl.int32), axis=1)
    tl.store(order + place, index.to(tl.uint8))
    tl.store(midpoints + place, (value + tl.min(tl.where(later, others, math.inf), axis=1)) * 0.5)


@triton.jit
def _table_kernel(
    x_pointer: tl.tensor,
    offset: tl.tensor | None,
    midpoints: tl.tensor,
    order: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    i = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    x = tl.load(x_pointer + i, i < count, other=0).to(tl.float32)
    if offset is not None:
        x = tl.where(i < count, x - tl.load(offset), 0)
    absmax = _largest_magnitude(x)
    tl.store(scales + block, absmax, block * BLOCK_SIZE < count)

    # The reciprocal of a huge scale is subnormal, and would lose bits.
    shrink = tl.where(absmax > 2.0**126, 0.25, 1.0)
    scaled = x * shrink * _reciprocal_or_zero(absmax * shrink)
    place = tl.zeros(x.shape, tl.int32)
    for step in tl.static_range(BITS):  # a binary search for the number of midpoints below each value
        half = 1 << BITS - 1 - step
        place += tl.where(scaled > tl.load(midpoints + place + (half - 1)), half, 0)
    codes = tl.load(order + place)

    if BITS == 8:
        tl.store(data + i, codes, i < count)
    else:
        high, low = tl.split(tl.reshape(codes, (BLOCKS, BLOCK_SIZE // 2, 2)))
        byte = block * (BLOCK_SIZE // 2) + tl.arange(0, BLOCK_SIZE // 2)[None, :]
        tl.store(data + byte, high << 4 | low, 2 * byte < count)


@triton.jit
def _finite_mean_kernel(scales: tl.tensor, mean: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """One program, so that the order of the sum is fixed, and in float64, so that it cannot overflow."""
    total, finite_count = tl.zeros((TILE,), tl.float64), tl.zeros((TILE,), tl.int32)
    for start in range(0, count, TILE):
        i = start + tl.arange(0, TILE)
        scale = tl.load(scales + i, i < count, other=math.inf)
        total += tl.where(scale < math.inf, scale, 0).to(tl.float64)
        finite_count += (scale < math.inf).to(tl.int32)
    tl.store(mean, (tl.sum(total) / tl.maximum(tl.sum(finite_count), 1).to(tl.float64)).to(tl.float32))
