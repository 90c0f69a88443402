"""Keeps memory busy between two short kernels, through programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from lowbit.triton_kernels.ptx.intrinsics import prefetch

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


@triton.jit
def let_next_kernel_start(last_step: tl.tensor, PDL: tl.constexpr) -> None:
    """Starts the next kernel in the last iteration. Any earlier, its CTAs would occupy SMs idly."""
    if PDL:
        if last_step:
            gdc_launch_dependents()
