"""Keeps the memory busy where one short kernel ends and the next begins, through programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

LINE = tl.constexpr(128)  # bytes of the L2 cache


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
    """Asks L2 for SPANS spans of ROWS rows. All writes go through L2, so this need not wait for any."""
    PER_ROW: tl.constexpr = THREADS // ROWS
    thread, row_bytes = tl.arange(0, THREADS), w.k // F.block_size * F.block_bytes
    row = first_row + thread // PER_ROW
    for FIRST in tl.static_range(0, SPANS * F.span_bytes, PER_ROW * LINE):
        byte = first_span * F.span_bytes + FIRST + thread % PER_ROW * LINE
        wanted = (byte < tl.minimum(row_bytes, (first_span + SPANS) * F.span_bytes)) & (row < n)
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}", "=r,l,r",
            [w.data + row.to(tl.int64) * row_bytes + byte, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def let_next_kernel_start(last_step: tl.tensor, PDL: tl.constexpr) -> None:
    """Any earlier, its waiting programs would only take up room."""
    if PDL:
        if last_step:
            gdc_launch_dependents()
