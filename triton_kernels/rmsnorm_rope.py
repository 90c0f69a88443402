"""Gemma's preparation of queries and keys in one pass: a norm over each head, a scale, and a rotation."""

import triton
import triton.language as tl

from lowbit import ops
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.rotary import launch_over_heads, load_angles, load_channels, locate, rotate, store_channels
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


@ops.rmsnorm_rope.implement("triton")
def rmsnorm_rope(
    plan: Plan,
    out: Buffer,
    x: Buffer,
    weight: Buffer | None,
    positions: Buffer,
    frequencies: Buffer,
    eps: float,
    weight_offset: float,
    scale: float,
    out_dtype: str | None,
) -> None:
    strides = (
        x.strides,
        0 if weight is None else weight.strides[0],
        *positions.broadcast_strides(),
        *frequencies.strides,
    )
    arguments = weight, positions, frequencies, out, *strides, x.shape[1], eps, weight_offset, scale
    launch_over_heads(plan, rmsnorm_rope_kernel, x, frequencies.size, *arguments)


@triton.jit(do_not_specialize=["positions", "position_batch_stride", "position_stride", "seq"])
def rmsnorm_rope_kernel(
    x: tl.tensor,
    weight: tl.tensor | None,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    weight_stride: tl.tensor,
    position_batch_stride: tl.tensor,
    position_stride: tl.tensor,
    frequency_stride: tl.tensor,
    seq: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    b, s, head = locate(seq, HEADS, TILE_HEADS)
    source = x + b * x_strides[0] + s * x_strides[1] + head * x_strides[2], x_strides[3]
    target, position = out + ((b * seq + s) * HEADS + head) * DIM, b * position_batch_stride + s * position_stride
    wait_for_previous_kernel(PDL)
    angle = load_angles(positions + position, frequencies, frequency_stride, PAIRS)
    numbers = eps, weight_offset, scale
    norm_and_rotate(source, (target, 1), head < HEADS, weight, weight_stride, angle, numbers, DIM, PAIRS)


@triton.jit
def norm_and_rotate(
    source: tl.tuple,
    target: tl.tuple,
    valid: tl.tensor,
    weight: tl.tensor | None,
    weight_stride: tl.tensor,
    angle: tl.tensor,
    numbers: tl.tuple,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """`source` and `target` are each a column of heads and the stride of their channels.

    A head is held as three tiles, so that the two members of a pair sit in the same thread.
    """
    REST: tl.constexpr = DIM - 2 * PAIRS
    eps, weight_offset, scale = numbers
    re = load_channels(source[0], source[1], valid, 0, PAIRS)
    im = load_channels(source[0], source[1], valid, PAIRS, PAIRS)
    rest = load_channels(source[0], source[1], valid, 2 * PAIRS, REST)
    if weight is not None:
        squares = tl.sum(re * re + im * im, 1, keep_dims=True)
        if REST > 0:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        inverse_rms = tl.rsqrt(squares * (1 / DIM) + eps)
        re = re * inverse_rms * (weight_offset + load_channels(weight, weight_stride, True, 0, PAIRS))
        im = im * inverse_rms * (weight_offset + load_channels(weight, weight_stride, True, PAIRS, PAIRS))
        rest_weight = load_channels(weight, weight_stride, True, 2 * PAIRS, REST)
        rest = rest * inverse_rms * (weight_offset + rest_weight)

    re, im = rotate(re * scale, im * scale, angle)
    store_channels(target[0], re, valid, 0, PAIRS, target[1])
    store_channels(target[0], im, valid, PAIRS, PAIRS, target[1])
    store_channels(target[0], rest * scale, valid, 2 * PAIRS, REST, target[1])
