"""Which rows and keys a CTA takes, and where its results go.

A tile's rows are (query, head) pairs of one GQA group, so one read of K and V serves all the heads that share them.
Each CTA works out on the device which keys its rows can see, and reads only those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.splits import scratch_fields
from lowbit.triton_kernels.merge_attention import store_results

# The arguments that change from one step to the next. Triton would specialise a kernel on them if they came in a tuple.
VARYING = [f"{end}{suffix}" for end in ("first", "last") for suffix in ("", "_batch_stride", "_stride")]
VARYING += ["batch", "q_len", "kv_len", "splits"]
L2_ELEMENTS = tl.constexpr(2**22)  # of K and V that stay in the L2 cache while queries and results stream through it


class Work(NamedTuple):
    """A call's sizes, and one CTA's share of the work, which in the specialised kernel is one of its jobs."""

    batch: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    splits: tl.tensor
    b: tl.tensor
    kv_head: tl.tensor
    split: tl.tensor
    first_row: tl.tensor


@triton.jit
def nth_work(
    n: tl.tensor,
    total: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    splits: tl.tensor,
    CONFIG: tl.constexpr,
) -> Work:
    """Orders the work in groups of KV slices whose K and V fit in L2. A slice is one sequence, KV head and split.

    Within a group the last tiles of rows come first, since under a causal mask they take longest. Groups are counted
    from the end, so that the last is a whole one and has enough short tiles to even out the SMs.
    """
    kv_slices, from_end = batch * splits * CONFIG.kv_heads, total - 1 - n
    tiles = total // kv_slices
    cached_keys = tl.cast(L2_ELEMENTS // (CONFIG.k_width + CONFIG.v_width), tl.int32)
    l2_group = tl.minimum(cached_keys // (kv_len + 1) + 1, kv_slices)
    first_slice = from_end // (l2_group * tiles) * l2_group
    place, width = from_end - first_slice * tiles, tl.minimum(l2_group, kv_slices - first_slice)
    kv_slice, tile = kv_slices - 1 - first_slice - place % width, place // width
    kv_head, split, b = (
        kv_slice % CONFIG.kv_heads,
        kv_slice // CONFIG.kv_heads % splits,
        kv_slice // CONFIG.kv_heads // splits,
    )
    return Work(batch, q_len, kv_len, splits, b, kv_head, split, tile * CONFIG.rows)


@triton.jit
def key_ranges(cta: Work, row: tl.tensor, ends: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last key of each row."""
    b, i, kv_len = cta.b, _query_and_head(cta, row, CONFIG)[0].to(tl.int64), cta.kv_len
    return load_range_end(ends[0], b, i, 0, kv_len), load_range_end(ends[1], b, i, -1, kv_len - 1)


@triton.jit
def key_span(cta: Work, first: tl.tensor, last: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys `start ≤ j < stop` that this CTA reads. Splits divide the keys in range, not the whole cache."""
    start = tl.min(tl.where(first <= last, first, cta.kv_len))
    stop = tl.max(tl.where(first <= last, last + 1, start))
    if CONFIG.split:
        share = tl.cdiv(tl.cdiv(stop - start, cta.splits), CONFIG.keys) * CONFIG.keys
        start = tl.minimum(start + cta.split * share, stop)
        stop = tl.minimum(start + share, stop)
    return start, stop


@triton.jit
def query_rows(cta: Work, row: tl.tensor, q: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    i, head = _query_and_head(cta, row, CONFIG)
    return q + cta.b.to(tl.int64) * strides[0] + i.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def store_rows(
    cta: Work,
    row: tl.tensor,
    channel: tl.tensor,
    results: tl.tuple,
    out: tl.tensor,
    max_logit: tl.tensor,
    exp_sum: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    i, head = _query_and_head(cta, row, CONFIG)
    slot = cta.b.to(tl.int64) * cta.q_len * HEADS + (i * HEADS + head)
    valid = cta.first_row + row < cta.q_len * CONFIG.group
    if CONFIG.split:
        fields = scratch_fields(results[0], cta.batch * cta.q_len * HEADS * cta.splits, CONFIG.v_dim)
        store_results(fields, slot * cta.splits + cta.split, valid, channel, out, max_logit, exp_sum, CONFIG.v_dim)
    else:
        store_results(results, slot, valid, channel, out, max_logit, exp_sum, CONFIG.v_dim)


@triton.jit
def _query_and_head(cta: Work, row: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows past the end repeat the last query, so that they widen no range."""
    row += cta.first_row
    return tl.minimum(row // CONFIG.group, cta.q_len - 1), cta.kv_head * CONFIG.group + row % CONFIG.group


@triton.jit
def load_range_end(source: tl.tuple, b: tl.tensor, i: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """One end of each row's range: loaded from a table, or a number plus the strides times the indices."""
    origin, batch_stride, stride = source
    end = origin + (b.to(tl.int64) * batch_stride + i * stride)
    if origin.dtype.is_ptr():
        end = tl.load(end).to(tl.int64)
    return tl.minimum(tl.maximum(end, least), most).to(tl.int32)
