"""What `clustered` and `staged` share: a thread's registers of the left operand and of the result.

A quad of threads holds two neighbouring rows of w.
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
    """Eight pairs of weights from each row: the `RUN`th of a thread's four runs from the row, span and column `at`."""
    STEP: tl.constexpr = RUN // 2 * 128 + RUN % 2 * F.partner
    row, span, column = at
    operand: tl.tuple = ()
    for ROW in tl.static_range(2):
        run = F.read(Staged(w, source, address, scales[ROW][RUN // 2]), Place(row + ROW, span, column, STEP, 16), F)
        even, odd = pairs(weights_for_product(run, F))
        operand += unstacked(hopper.rounded_pair(even, odd, DTYPE))
    return operand


@triton.jit
def store_total(
    out: Output,
    total: tl.tensor,
    thread: tl.tensor,
    wanted: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    routing: Routing,
) -> None:
    """Of every eight tokens from `position` on, a thread holds two in each of its two rows."""
    THREADS: tl.constexpr = total.shape[0]
    EIGHTS: tl.constexpr = total.numel // (4 * THREADS)
    result = total.reshape(THREADS, EIGHTS, 2, 2).permute(0, 1, 3, 2).reshape(THREADS, 2 * EIGHTS, 2)
    held = tl.arange(0, 2 * EIGHTS)[None, :, None]
    token = gathered_token_at(position + held // 2 * 8 + thread % 4 * 2 + held % 2, m, routing)
    store(out, result, tl.where(wanted, token, -1), first_row + thread // 4 * 2 + tl.arange(0, 2)[None, None, :], n)


@triton.jit
def gathered_token_at(position: tl.tensor, m: tl.tensor, routing: Routing) -> tl.tensor:
    """As `token_at`, whose load would bring its own layout. Triton 3.6 jumbles a mask when it converts that."""
    if routing.order is None:
        return token_at(position, m, routing)
    else:
        return gather(routing.order, position, True).to(tl.int64)
