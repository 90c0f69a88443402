"""Which rows and keys a program takes, and where its results go.

A tile's rows are (query, head) pairs of one group, so a single read of K and V serves all the heads that share them.
Each program works out on the device which keys its rows can see, and reads only those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.splits import scratch_fields
from lowbit.triton_kernels.merge_attention import store_results

# The arguments that change from one step to the next. Triton would specialise a kernel on them if they came in a tuple.
VARYING = [f"{end}{part}" for end in ("first", "last") for part in ("", "_batch_stride", "_stride")]
VARYING += ["batch", "q_len", "kv_len", "splits"]
CACHED_ELEMENTS = tl.constexpr(2**23)  # of K and V: so many stay in the L2 cache


class Program(NamedTuple):
    """A call's sizes, and a program's share of them."""

    batch: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    splits: tl.tensor
    b: tl.tensor
    kv_head: tl.tensor
    split: tl.tensor
    first_row: tl.tensor


@triton.jit
def this_program(
    batch: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor, splits: tl.tensor, CONFIG: tl.constexpr
) -> Program:
    """A stream is the keys of one sequence, KV head and split. Programs go through them a cacheful at a time.

    Within a cacheful the last tiles of rows start first: causal ones take longest.
    """
    streams = batch * splits * CONFIG.kv_heads
    tiles = tl.num_programs(0) // streams
    cached_keys = tl.cast(CACHED_ELEMENTS // (CONFIG.k_width + CONFIG.v_width), tl.int32)
    cacheful = tl.minimum(cached_keys // (kv_len + 1) + 1, streams)
    first_stream = tl.program_id(0) // (cacheful * tiles) * cacheful
    place, width = tl.program_id(0) - first_stream * tiles, tl.minimum(cacheful, streams - first_stream)
    stream, tile = first_stream + place % width, tiles - 1 - place // width
    kv_head, split, b = (
        stream % CONFIG.kv_heads,
        stream // CONFIG.kv_heads % splits,
        stream // CONFIG.kv_heads // splits,
    )
    return Program(batch, q_len, kv_len, splits, b, kv_head, split, tile * CONFIG.rows)


@triton.jit
def key_ranges(program: Program, row: tl.tensor, ends: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last key of each row."""
    b, i, kv_len = program.b, _query_and_head(program, row, CONFIG)[0].to(tl.int64), program.kv_len
    return _range_end(ends[0], b, i, 0, kv_len), _range_end(ends[1], b, i, -1, kv_len - 1)


@triton.jit
def key_span(program: Program, first: tl.tensor, last: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys `start ≤ j < stop` that this program reads. Splits share the keys in range, not the whole cache."""
    start = tl.min(tl.where(first <= last, first, program.kv_len))
    stop = tl.max(tl.where(first <= last, last + 1, start))
    if CONFIG.split:
        share = tl.cdiv(tl.cdiv(stop - start, program.splits), CONFIG.keys) * CONFIG.keys
        start = tl.minimum(start + program.split * share, stop)
        stop = tl.minimum(start + share, stop)
    return start, stop


@triton.jit
def query_rows(program: Program, row: tl.tensor, q: tl.tensor, strides: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    i, head = _query_and_head(program, row, CONFIG)
    return q + program.b.to(tl.int64) * strides[0] + i.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def store_rows(
    program: Program,
    row: tl.tensor,
    channel: tl.tensor,
    results: tl.tuple,
    out: tl.tensor,
    max_logit: tl.tensor,
    exp_sum: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = CONFIG.kv_heads * CONFIG.group
    i, head = _query_and_head(program, row, CONFIG)
    slot = program.b.to(tl.int64) * program.q_len * HEADS + (i * HEADS + head)
    live = program.first_row + row < program.q_len * CONFIG.group
    if CONFIG.split:
        fields = scratch_fields(results[0], program.batch * program.q_len * HEADS * program.splits, CONFIG.v_dim)
        store_results(
            fields, slot * program.splits + program.split, live, channel, out, max_logit, exp_sum, CONFIG.v_dim
        )
    else:
        store_results(results, slot, live, channel, out, max_logit, exp_sum, CONFIG.v_dim)


@triton.jit
def _query_and_head(program: Program, row: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows past the end repeat the last query, so that they widen no range."""
    row += program.first_row
    return tl.minimum(row // CONFIG.group, program.q_len - 1), program.kv_head * CONFIG.group + row % CONFIG.group


@triton.jit
def _range_end(source: tl.tuple, b: tl.tensor, i: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """One end of each row's range: an entry of a table, or a number that moves on by the strides."""
    origin, batch_stride, stride = source
    end = origin + (b.to(tl.int64) * batch_stride + i * stride)
    if origin.dtype.is_ptr():
        end = tl.load(end).to(tl.int64)
    return tl.minimum(tl.maximum(end, least), most).to(tl.int32)
