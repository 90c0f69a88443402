"""The `mma` fragments that `clustered` and `staged` share: the decoded weights, and the accumulator.

A quad of four threads holds two adjacent rows of w.
"""

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.conversions import gather
from lowbit.triton_kernels.formats.registers import pairs, unstacked
from lowbit.triton_kernels.formats.runs import Place, weights_for_product
from lowbit.triton_kernels.formats.staging import Source, Staged
from lowbit.triton_kernels.matmul.operands import Output, Routing, store, token_at
from lowbit.triton_kernels.ptx import hopper


@triton.jit
def weight_operand(
    w: tl.tuple,
    source: Source,
    address: tl.tensor,
    scales: tl.tuple,
    at: tl.tuple,
    RUN: tl.constexpr,
    F: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """Decodes run number RUN of the thread's four into eight 16-bit pairs for each row. `at` is (row, span, column)."""
    STEP: tl.constexpr = RUN // 2 * 128 + RUN % 2 * F.partner
    row, span, column = at
    operand: tl.tuple = ()
    for ROW in tl.static_range(2):
        run = F.read(Staged(w, source, address, scales[ROW][RUN // 2]), Place(row + ROW, span, column, STEP, 16), F)
        even, odd = pairs(weights_for_product(run, F))
        operand += unstacked(hopper.rounded_pair(even, odd, DTYPE))
    return operand


@triton.jit
def store_accumulator(
    out: Output,
    acc: tl.tensor,
    thread: tl.tensor,
    enabled: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    routing: Routing,
) -> None:
    """Of every eight tokens from `position` on, a thread holds two, for each of its two rows of w."""
    THREADS: tl.constexpr = acc.shape[0]
    EIGHTS: tl.constexpr = acc.numel // (4 * THREADS)
    result = acc.reshape(THREADS, EIGHTS, 2, 2).permute(0, 1, 3, 2).reshape(THREADS, 2 * EIGHTS, 2)
    held = tl.arange(0, 2 * EIGHTS)[None, :, None]
    token = gathered_token_at(position + held // 2 * 8 + thread % 4 * 2 + held % 2, m, routing)
    store(out, result, tl.where(enabled, token, -1), first_row + thread // 4 * 2 + tl.arange(0, 2)[None, None, :], n)


@triton.jit
def gathered_token_at(position: tl.tensor, m: tl.tensor, routing: Routing) -> tl.tensor:
    """As `token_at`, but without a `tl.load`, whose layout would make Triton 3.6 convert the mask wrongly."""
    if routing.order is None:
        return token_at(position, m, routing)
    else:
        return gather(routing.order, position, True).to(tl.int64)
