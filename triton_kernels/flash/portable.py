"""Attention in plain Triton, for prefill and decoding on any GPU."""

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.mainloop import load_queries, mainloop, sees_non_finite
from lowbit.triton_kernels.flash.rows import VARYING, key_ranges, key_span, nth_work, query_rows, store_rows
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start
from lowbit.triton_kernels.ptx.intrinsics import is_finite, wait_for_previous_kernel

FEW_CTAS = tl.constexpr(64)


@triton.jit(do_not_specialize=VARYING)
def attention_portable(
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
    outer_scale: tl.tensor,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    cta = nth_work(tl.program_id(0), tl.num_programs(0), batch, q_len, kv_len, splits, CONFIG)
    row = tl.arange(0, CONFIG.rows)
    ends = (first, first_batch_stride, first_stride), (last, last_batch_stride, last_stride)
    # A few CTAs leave most SMs free, so the matmul that follows may start to prefetch its weights.
    let_next_kernel_start(tl.num_programs(0) <= FEW_CTAS, PDL and CONFIG.rows == 16)
    wait_for_previous_kernel(PDL)
    first_key, last_key = key_ranges(cta, row, ends, CONFIG)
    start, stop = key_span(cta, first_key, last_key, CONFIG)
    ranges = first_key, tl.minimum(last_key, stop - 1)

    q_rows = query_rows(cta, row, q, q_strides, CONFIG)
    queries = load_queries(q_rows, q_strides[3], 0, CONFIG), q_rows, q_strides[3]
    keys, values = (k, k_strides, cta.b, cta.kv_head), (v, v_strides, cta.b, cta.kv_head)
    acc, row_max, row_sum = mainloop(
        queries, keys, values, (start, stop), ranges, (inner_scale, outer_scale), CONFIG, False
    )
    if CONFIG.reads_masked_keys:
        if tl.min(is_finite(acc).to(tl.int32)) == 0:
            poisoned = sees_non_finite(values, (start, stop), ranges, CONFIG)
            acc, row_max, row_sum = mainloop(
                queries, keys, values, (start, stop), ranges, (inner_scale, outer_scale), CONFIG, True
            )
            acc = tl.where(poisoned[:, None], float("nan"), acc)

    out = acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    channel = tl.program_id(1) * CONFIG.v_width + tl.arange(0, CONFIG.v_width)
    store_rows(cta, row, channel, results, out, row_max * outer_scale, row_sum, CONFIG)
