"""Keeps memory busy between two short kernels, through programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from lowbit.triton_kernels.ptx.intrinsics import prefetch, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.plan import Launch, Plan

LINE = tl.constexpr(128)  # bytes in an L2 cache line


@triton.jit
def prefetch_rows(
    w: tl.tuple,
    first_row: tl.tensor,
    first_span: tl.tensor,
    n: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Prefetches SPANS spans of ROWS rows into L2. L2 is coherent, so this may precede the PDL wait."""
    PER_ROW: tl.constexpr = THREADS // ROWS
    thread, row_bytes = tl.arange(0, THREADS), w.k // F.block_size * F.block_bytes
    row = first_row + thread // PER_ROW
    for FIRST in tl.static_range(0, SPANS * F.span_bytes, PER_ROW * LINE):
        byte = first_span * F.span_bytes + FIRST + thread % PER_ROW * LINE
        enabled = (byte < tl.minimum(row_bytes, (first_span + SPANS) * F.span_bytes)) & (row < n)
        prefetch(w.data + row.to(tl.int64) * row_bytes + byte, enabled)


def side_by_side(plan: Plan, follows: bool, leads: bool) -> dict[str, bool]:
    """The constants of `wait_for_x` for the next launch. One that needed a copy of an operand must wait for that."""
    return {"FOLLOWS": follows and isinstance(plan.steps[-1], Launch), "LEADS": leads}


@triton.jit
def wait_for_x(PDL: tl.constexpr, FOLLOWS: tl.constexpr, LEADS: tl.constexpr) -> None:
    """Lets the launches of one `joint_linear` run side by side.

    One that LEADS starts the next as soon as x is complete. So one that FOLLOWS need not wait here. It waits at its end
    instead, since later kernels wait for it alone.
    """
    wait_for_previous_kernel(PDL and not FOLLOWS)
    if PDL and LEADS:
        gdc_launch_dependents()


@triton.jit
def let_next_kernel_start(last_step: tl.tensor, PDL: tl.constexpr) -> None:
    """Starts the next kernel in the last iteration. Any earlier, its CTAs would occupy SMs idly."""
    if PDL:
        if last_step:
            gdc_launch_dependents()
