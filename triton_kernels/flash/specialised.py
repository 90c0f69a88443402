"""Persistent, warp-specialised prefill on Hopper, in Gluon.

Each SM runs one CTA, which takes one job after another. A job is what a CTA of the portable kernel does: a tile of
rows. Two consumer warpgroups take 64 of its rows each, and share its tiles of K and V. A third warpgroup holds the
producers, which run ahead into the next job while the consumers finish this one.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lowbit.triton_kernels.flash.config import SPECIALISED
from lowbit.triton_kernels.flash.consumer import ROWS, Call, consumer
from lowbit.triton_kernels.flash.pipeline import JOB_STAGES, UNSWIZZLED, new_barriers, new_job_ring, new_tile_ring
from lowbit.triton_kernels.flash.producers import CHECKER_WARPS, Shared, checker, loader, scheduler
from lowbit.triton_kernels.flash.rows import VARYING
from lowbit.triton_kernels.ptx.intrinsics import pass_launch_on, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

K_STAGES = gl.constexpr(SPECIALISED["stages"])
V_STAGES = gl.constexpr(SPECIALISED["stages"] + 1)  # one more, in which a tile is checked


def descriptor(x: Buffer, shape: list[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    return TensorDescriptor(x, shape, strides, block, gl.NVMMASharedLayout(128, 16, len(block)))


def launch_specialised(plan: Plan, jobs: int, *arguments: Any, **constants: Any) -> None:
    claimed = plan.empty([1], "int32")
    if jobs > plan.gpu.sms:
        plan.launch(reset_counter, (1,), claimed, num_warps=1)
    plan.launch(attention_specialised, (min(jobs, plan.gpu.sms),), *arguments, claimed, jobs, **constants)


@triton.jit
def reset_counter(counter: tl.tensor, PDL: tl.constexpr) -> None:
    pass_launch_on(PDL)
    tl.store(counter, 0)


@gluon.jit(do_not_specialize=[*VARYING, "jobs"])
def attention_specialised(
    q: gl.tensor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    results: gl.tuple,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    first: gl.tensor,
    first_batch_stride: gl.tensor,
    first_stride: gl.tensor,
    last: gl.tensor,
    last_batch_stride: gl.tensor,
    last_stride: gl.tensor,
    batch: gl.tensor,
    q_len: gl.tensor,
    kv_len: gl.tensor,
    splits: gl.tensor,
    inner_scale: gl.tensor,
    outer_scale: gl.tensor,
    claimed: gl.tensor,
    jobs: gl.tensor,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The arguments up to `claimed` are those of the portable kernel. The strides of k and v are unused here."""
    shared = Shared(
        (batch, q_len, kv_len, splits),
        ((first, first_batch_stride, first_stride), (last, last_batch_stride, last_stride)),
        new_job_ring(),
        new_tile_ring(k, K_STAGES),
        new_tile_ring(v, V_STAGES),
        new_barriers(1, 1),
        new_barriers(V_STAGES, 1),
        gl.allocate_shared_memory(gl.int8, [JOB_STAGES, CONFIG.rows], UNSWIZZLED),
    )
    queries = gl.allocate_shared_memory(k.dtype, [2, ROWS, CONFIG.k_width], gl.NVMMASharedLayout(128, 16))
    call = Call(q, q_strides, results, inner_scale, outer_scale, queries)
    wait_for_previous_kernel(PDL)
    gl.warp_specialize(
        [
            (consumer, (shared, call, 0, CONFIG)),
            (consumer, (shared, call, 1, CONFIG)),
            (checker, (shared, CONFIG)),
            (loader, (shared, k, v, CONFIG)),
            (scheduler, (shared, claimed, jobs, CONFIG)),
        ],
        worker_num_warps=[4, CHECKER_WARPS, 1, 1],
        worker_num_regs=[232, 40, 40, 40],
    )
