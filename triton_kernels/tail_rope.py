"""DeepSeek's rotary embedding, which rotates adjacent channels at the end of each head."""

import triton
import triton.language as tl

from lowbit import ops
from lowbit.triton_kernels.ptx.intrinsics import is_finite, padded, wait_for_previous_kernel
from lowbit.triton_kernels.rotary import launch_over_heads, load_angles, load_channels, locate, rotate, store_channels
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


@ops.tail_rope.implement("triton")
def tail_rope(
    plan: Plan, out: Buffer, x: Buffer, positions: Buffer, frequencies: Buffer, inverse: bool, out_dtype: str | None
) -> None:
    strides = x.strides, *positions.broadcast_strides(), *frequencies.strides
    arguments = positions, frequencies, out, *strides, x.shape[1], -1.0 if inverse else 1.0
    launch_over_heads(plan, tail_rope_kernel, x, frequencies.size, *arguments)


@triton.jit(do_not_specialize=["positions", "position_batch_stride", "position_stride", "seq"])
def tail_rope_kernel(
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    position_batch_stride: tl.tensor,
    position_stride: tl.tensor,
    frequency_stride: tl.tensor,
    seq: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    COPIED: tl.constexpr = DIM - 2 * PAIRS
    b, s, head = locate(seq, HEADS, TILE_HEADS)
    source = x + b * x_strides[0] + s * x_strides[1] + head * x_strides[2]
    target, valid = out + ((b * seq + s) * HEADS + head) * DIM, head < HEADS

    wait_for_previous_kernel(PDL)
    copied = load_channels(source, x_strides[3], valid, 0, COPIED)
    if PAIRS > 0:
        tail = load_channels(source, x_strides[3], valid, COPIED, 2 * PAIRS)
        position = positions + b * position_batch_stride + s * position_stride
        angle = direction * load_angles(position, frequencies, frequency_stride, PAIRS)
        re, im = tl.split(tail.reshape(TILE_HEADS, padded(PAIRS), 2))
        finite = is_finite(re) & is_finite(im) & is_finite(angle)
        re, im = rotate(re, im, angle)
        tail = tl.interleave(tl.where(finite, re, 0.0), tl.where(finite, im, 0.0))
        store_channels(target, tail, valid, COPIED, 2 * PAIRS)
    store_channels(target, tl.where(is_finite(copied), copied, 0.0), valid, 0, COPIED)
