"""The `mma` fragments that `clustered` and `staged` share: the decoded weights, and the accumulator.

A quad of four threads holds two adjacent rows of w.
"""

from typing import Any

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.conversions import gather
from lowbit.triton_kernels.formats.registers import interleave, pairs, stacked, unstacked
from lowbit.triton_kernels.formats.runs import Place, Run, weights_for_product
from lowbit.triton_kernels.formats.sides import row_scale
from lowbit.triton_kernels.formats.staging import Source, Staged
from lowbit.triton_kernels.matmul.operands import Output, Routing, store, store_at, token_at
from lowbit.triton_kernels.ptx import cluster, hopper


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
        operand += unstacked(_rounded_weights(run, F, DTYPE))
    return operand


@triton.jit
def with_row_scales(acc: tl.tuple, w: tl.tuple, rows: tl.tuple, exists: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Applies the scales of the thread's two rows, if the decoder left them out."""
    if F.unscaled:
        scales = row_scale(w, rows[0], exists, F), row_scale(w, rows[1], exists, F)
        scaled: tl.tuple = ()
        for INDEX in tl.static_range(len(acc)):
            scaled += (acc[INDEX] * scales[INDEX // 2 % 2],)
        return scaled
    else:
        return acc


@triton.jit
def _rounded_weights(run: Run, F: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Where 16-bit arithmetic also rounds each weight once, it takes fewer instructions than float32."""
    TERMS: tl.constexpr = _terms_of_scale(F, DTYPE)
    if TERMS == 0:
        even, odd = pairs(weights_for_product(run, F))
        return hopper.rounded_pair(even, odd, DTYPE)
    else:
        high = run.scale
        if TERMS == 2:
            high = (high.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        scale: tl.tuple = (hopper.rounded_pair(high, high, DTYPE),)
        if TERMS == 2:
            scale += (hopper.rounded_pair(run.scale - high, run.scale - high, DTYPE),)
        first, second = hopper.scaled_pairs(run.codes, scale, F.zero, DTYPE)
        return interleave(first, second)


@triton.constexpr_function
def _terms_of_scale(F: Any, dtype: tl.dtype) -> int:
    """How many numbers of `dtype` add up to a scale for `scaled_pairs`, or 0 if that cannot decode the format.

    A float16 has three more bits than a bfloat16, and their product with a code of five bits still fits one.
    """
    if not F.small_codes.value or F.has_minimum.value or F.has_sub_scale.value:
        return 0
    if ("bfloat16" if dtype == tl.bfloat16 else "float16") in F.scale_fits.value:
        return 1
    return 2 if "float16" in F.scale_fits.value and F.largest_value.value <= 32 else 0


@triton.jit
def store_accumulator(
    out: Output,
    acc: tl.tuple,
    thread: tl.tensor,
    enabled: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    routing: Routing,
) -> None:
    """Of every eight tokens from `position` on, a thread holds two, for each of its two rows of w."""
    THREADS: tl.constexpr = thread.shape[0]
    EIGHTS: tl.constexpr = min(len(acc) // 4, 4)  # at a time
    held, row = tl.arange(0, 2 * EIGHTS)[None, :, None], first_row + thread // 4 * 2 + tl.arange(0, 2)[None, None, :]
    own = position + thread % 4 * 2
    for FIRST in tl.static_range(0, len(acc), 4 * EIGHTS):
        result = stacked(acc[FIRST : FIRST + 4 * EIGHTS]).reshape(THREADS, EIGHTS, 2, 2).permute(0, 1, 3, 2)
        result, later = result.reshape(THREADS, 2 * EIGHTS, 2), 2 * FIRST + held // 2 * 8 + held % 2
        if routing.order is None:  # in this form, a store takes one comparison and one addition
            offset = own.to(tl.int64) * out.token_stride + later.to(tl.int64) * out.token_stride
            store_at(out, result, offset, later < tl.where(enabled, m - own, 0), row, n)
        else:
            store(out, result, tl.where(enabled, gathered_token_at(own + later, m, routing), -1), row, n)


@triton.jit
def store_sum_of_splits(
    out: Output,
    acc: tl.tuple,
    scratch: tl.tensor,
    thread: tl.tensor,
    k_slice: tl.tensor,
    splits: tl.tensor,
    position: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    routing: Routing,
    SLICES: tl.constexpr = 1,
    SLICE_BYTES: tl.constexpr = 0,
) -> None:
    """Sums `acc` over a cluster's CTAs and their k slices, which take turns at the tokens (a reduce-scatter).

    The sums pass through shared memory from `scratch` on, of which each slice has SLICE_BYTES.
    """
    STRIDE: tl.constexpr = 16 * thread.shape[0] // SLICES
    EIGHTS: tl.constexpr = 1 if len(acc) <= 32 else 4  # in a turn
    TURNS: tl.constexpr = len(acc) // (4 * EIGHTS)
    tl.debug_barrier()  # every warp has finished reading this memory
    cluster.publish(acc, scratch + k_slice * SLICE_BYTES + 16 * thread, STRIDE)
    for first in range((splits - 1 - tl.program_id(0) % splits) * SLICES, TURNS, splits * SLICES):
        enabled, eight = first + k_slice < TURNS, (first + k_slice) * EIGHTS
        sums: tl.tuple = ()
        for LATER in tl.static_range(EIGHTS):
            address = scratch + 16 * thread + (eight + LATER) * STRIDE
            sums += cluster.sum_over_cluster(address, tl.where(enabled, splits, 0), SLICES, SLICE_BYTES)
        store_accumulator(out, sums, thread, enabled, position + 8 * eight, first_row, m, n, routing)
    if splits > 1:
        cluster.leave_cluster()


@triton.jit
def gathered_token_at(position: tl.tensor, m: tl.tensor, routing: Routing) -> tl.tensor:
    """As `token_at`, but without a `tl.load`, whose layout would make Triton 3.6 convert the mask wrongly."""
    if routing.order is None:
        return token_at(position, m, routing)
    else:
        return gather(routing.order, position, True).to(tl.int64)
