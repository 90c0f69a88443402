"""A residual connection, and the norm that follows it. A CTA takes one row."""

import triton
import triton.language as tl

from lowbit import ops
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2, pass_launch_on, prefetch
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


@ops.add_rmsnorm.implement("triton")
def add_rmsnorm(
    plan: Plan,
    results: tuple[Buffer, Buffer],
    x: Buffer,
    update: Buffer | None,
    weight: Buffer,
    eps: float,
    weight_offset: float,
) -> None:
    if not x.size:
        return
    x, update, width = plan.matrix(x), update and plan.matrix(update), next_power_of_2(x.shape[-1])
    plan.launch(
        add_rmsnorm_rows, x.shape[:1], x, update, plan.contiguous(weight), *results, x.strides,
        update and update.strides, eps, weight_offset, DIM=x.shape[1], WIDTH=width,
        num_warps=min(16 if width <= 2**14 else 32, max(1, width // 512)),
    )  # fmt: skip


@triton.jit
def add_rmsnorm_rows(
    x: tl.tensor,
    update: tl.tensor | None,
    weight: tl.tensor,
    total_out: tl.tensor,
    normed_out: tl.tensor,
    x_strides: tl.tuple,
    update_strides: tl.tuple | None,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH).to(tl.int64)
    valid = channel < DIM
    if PDL:
        prefetch(weight + channel, valid & (channel % 16 == 0))
    pass_launch_on(PDL)
    total = tl.load(x + row * x_strides[0] + channel * x_strides[1], valid, 0.0)
    gain = weight_offset + tl.load(weight + channel, valid, 0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + row * update_strides[0] + channel * update_strides[1], valid, 0.0)  # type: ignore[index]
        total = (total.to(tl.float32) + added.to(tl.float32)).to(total.dtype)
    tl.store(total_out + row * DIM + channel, total, valid)
    wide = total.to(tl.float32)
    tl.store(normed_out + row * DIM + channel, wide * tl.rsqrt(tl.sum(wide * wide) * (1 / DIM) + eps) * gain, valid)
