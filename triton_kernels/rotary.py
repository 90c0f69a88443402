"""What the two RoPE kernels share. Each CTA takes some heads of one token, which all rotate by the same angles."""

from typing import Any

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2, padded
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

MANY_TOKENS = 64
# An accurate sine is slow, so a thread computes it once for several heads. More would need too many registers.
ELEMENTS_PER_THREAD = 32


def launch_over_heads(plan: Plan, kernel: Any, x: Buffer, pairs: int, *arguments: Any) -> None:
    """The kernel takes `x`, then `arguments`."""
    batch, seq, heads, dim = x.shape
    tile_heads, warps = head_tile(batch * seq, heads, dim)
    grid = (batch * seq * cdiv(heads, tile_heads) if dim else 0,)
    constants = {"HEADS": heads, "DIM": dim, "PAIRS": pairs, "TILE_HEADS": tile_heads}
    plan.launch(kernel, grid, x, *arguments, **constants, num_warps=warps)


def head_tile(tokens: int, heads: int, dim: int) -> tuple[int, int]:
    """The heads and the warps of a CTA. With few tokens, one head each gives the lowest latency."""
    width, per_warp = next_power_of_2(dim), 32 * ELEMENTS_PER_THREAD
    if tokens >= MANY_TOKENS:
        return min(next_power_of_2(heads), max(1, per_warp // width)), min(16, max(1, width // per_warp))
    return 1, min(16, max(1, width // 512))


@triton.jit
def locate(seq: tl.tensor, HEADS: tl.constexpr, TILE_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This CTA's batch index, its index in the sequence, and a column of its heads."""
    TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, first_head = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE_HEADS
    head = first_head + tl.arange(0, TILE_HEADS)[:, None]
    return (token // seq).to(tl.int64), (token % seq).to(tl.int64), head.to(tl.int64)


@triton.jit
def load_angles(position: tl.tensor, frequencies: tl.tensor, stride: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """A row of angles. Both roundings to float32 are part of the definition."""
    pair = tl.arange(0, padded(PAIRS))[None, :]
    return tl.load(position).to(tl.float32) * tl.load(frequencies + pair.to(tl.int64) * stride, pair < PAIRS, 0.0)


@triton.jit
def rotate(re: tl.tensor, im: tl.tensor, angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    cos, sin = tl.cos(angle), tl.sin(angle)  # these reduce any angle exactly; they are not the hardware's fast ones
    return re * cos - im * sin, re * sin + im * cos


@triton.jit
def load_channels(
    rows: tl.tensor, stride: tl.tensor, valid: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """COUNT channels from START on, as float32, padded with zeros to a power of two."""
    channel = tl.arange(0, padded(COUNT))[None, :]
    return tl.load(rows + (START + channel).to(tl.int64) * stride, (channel < COUNT) & valid, 0.0).to(tl.float32)


@triton.jit
def store_channels(
    rows: tl.tensor,
    values: tl.tensor,
    valid: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    stride: tl.tensor = 1,
) -> None:
    channel = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows + (START + channel).to(tl.int64) * stride, values, (channel < COUNT) & valid)
