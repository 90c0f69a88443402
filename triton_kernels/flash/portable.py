"""One kernel for prefill and decoding, on any card."""

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.rows import VARYING, key_ranges, key_span, query_rows, store_rows, this_program
from lowbit.triton_kernels.flash.sweep import load_queries, sees_bad_value, sweep
from lowbit.triton_kernels.ptx.intrinsics import is_finite, wait_for_previous_kernel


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
    gain: tl.tensor,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    program, row = this_program(batch, q_len, kv_len, splits, CONFIG), tl.arange(0, CONFIG.rows)
    ends = (first, first_batch_stride, first_stride), (last, last_batch_stride, last_stride)
    wait_for_previous_kernel(PDL)
    first_key, last_key = key_ranges(program, row, ends, CONFIG)
    start, stop = key_span(program, first_key, last_key, CONFIG)
    ranges = first_key, tl.minimum(last_key, stop - 1)

    q_rows = query_rows(program, row, q, q_strides, CONFIG)
    queries = load_queries(q_rows, q_strides[3], 0, CONFIG), q_rows, q_strides[3]
    keys, values = (k, k_strides, program.b, program.kv_head), (v, v_strides, program.b, program.kv_head)
    acc, top, total = sweep(queries, keys, values, (start, stop), ranges, (inner_scale, gain), CONFIG, False)
    if CONFIG.may_leak:
        if tl.min(is_finite(acc).to(tl.int32)) == 0:
            spoilt = sees_bad_value(values, (start, stop), ranges, CONFIG)
            acc, top, total = sweep(queries, keys, values, (start, stop), ranges, (inner_scale, gain), CONFIG, True)
            acc = tl.where(spoilt[:, None], float("nan"), acc)

    out = acc * tl.where(total == 0, 0.0, 1 / total)[:, None]
    channel = tl.program_id(1) * CONFIG.v_width + tl.arange(0, CONFIG.v_width)
    store_rows(program, row, channel, results, out, top * gain, total, CONFIG)
