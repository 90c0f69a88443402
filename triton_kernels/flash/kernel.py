"""One kernel for prefill and decoding.

A tile's rows are (query, head) pairs of one group, so a single read of K and V serves all the heads that share them.
Each program works out on the device which keys its rows can see, and reads only those.
"""

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.splits import scratch_fields
from lowbit.triton_kernels.flash.sweep import load_queries, sees_bad_value, sweep
from lowbit.triton_kernels.intrinsics import is_finite, wait_for_previous_kernel
from lowbit.triton_kernels.merge_attention import store_results

_RANGES = [f"{end}{part}" for end in ("first", "last") for part in ("", "_batch_stride", "_stride")]


@triton.jit(do_not_specialize=[*_RANGES, "batch", "q_len", "kv_len", "splits"])
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    results: tl.tuple,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    first: tl.tensor,
    first_batch_stride: tl.tensor,
    first_stride: tl.tensor,
    last: tl.tensor,
    last_batch_stride: tl.tensor,
    last_stride: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    splits: tl.tensor,
    inner_scale: tl.tensor,
    gain: tl.tensor,
    PLAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = PLAN.kv_heads * PLAN.group
    # A stream is the keys of one sequence, KV head and split. The last tiles start first: causal ones take longest.
    streams = batch * splits * PLAN.kv_heads
    stream, tile = tl.program_id(0) % streams, (tl.num_programs(0) - 1 - tl.program_id(0)) // streams
    kv_head, split, b = stream % PLAN.kv_heads, stream // PLAN.kv_heads % splits, stream // PLAN.kv_heads // splits
    row = tile * PLAN.rows + tl.arange(0, PLAN.rows)
    # Rows past the end repeat the last query, so that they widen no range.
    i, head = tl.minimum(row // PLAN.group, q_len - 1), kv_head * PLAN.group + row % PLAN.group

    wait_for_previous_kernel(PDL)
    first_key = _range_end(first, b.to(tl.int64) * first_batch_stride + i.to(tl.int64) * first_stride, 0, kv_len)
    last_key = _range_end(last, b.to(tl.int64) * last_batch_stride + i.to(tl.int64) * last_stride, -1, kv_len - 1)
    start, stop = _span(first_key, last_key, kv_len, split, splits, PLAN)
    ranges = first_key, tl.minimum(last_key, stop - 1)

    q_rows = q + b.to(tl.int64) * q_strides[0] + i.to(tl.int64) * q_strides[1] + head.to(tl.int64) * q_strides[2]
    queries = load_queries(q_rows, q_strides[3], 0, PLAN), q_rows, q_strides[3]
    keys, values = (k, k_strides, b, kv_head), (v, v_strides, b, kv_head)
    acc, top, total = sweep(queries, keys, values, (start, stop), ranges, (inner_scale, gain), PLAN, False)
    if PLAN.may_leak:
        if tl.min(is_finite(acc).to(tl.int32)) == 0:
            spoilt = sees_bad_value(values, (start, stop), ranges, PLAN)
            acc, top, total = sweep(queries, keys, values, (start, stop), ranges, (inner_scale, gain), PLAN, True)
            acc = tl.where(spoilt[:, None], float("nan"), acc)

    out = acc * tl.where(total == 0, 0.0, 1 / total)[:, None]
    slot, live = b.to(tl.int64) * q_len * HEADS + (i * HEADS + head), row < q_len * PLAN.group
    channel = tl.program_id(1) * PLAN.v_width + tl.arange(0, PLAN.v_width)
    if PLAN.split:
        fields = scratch_fields(results[0], batch * q_len * HEADS * splits, PLAN.v_dim)
        store_results(fields, slot * splits + split, live, channel, out, top * gain, total, PLAN.v_dim)
    else:
        store_results(results, slot, live, channel, out, top * gain, total, PLAN.v_dim)


@triton.jit
def _range_end(origin: tl.tensor, offset: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """One end of each row's range: an entry of a table, or a number that moves on by `offset`."""
    end = origin + offset
    if origin.dtype.is_ptr():
        end = tl.load(end).to(tl.int64)
    return tl.minimum(tl.maximum(end, least), most).to(tl.int32)


@triton.jit
def _span(
    first: tl.tensor, last: tl.tensor, kv_len: tl.tensor, split: tl.tensor, splits: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys `start ≤ j < stop` that this program reads. Splits share the keys in range, not the whole cache."""
    start = tl.min(tl.where(first <= last, first, kv_len))
    stop = tl.max(tl.where(first <= last, last + 1, start))
    if PLAN.split:
        share = tl.cdiv(tl.cdiv(stop - start, splits), PLAN.keys) * PLAN.keys
        start = tl.minimum(start + split * share, stop)
        stop = tl.minimum(start + share, stop)
    return start, stop
