"""Attention of one query over packed pages. The codes go through the tensor cores, and the scales stay outside.

A CTA is one warp, with a few heads of one GQA group. Its rows are (block, head) pairs, and each sees only the channels
of its block. Those rows would otherwise be the tensor core's padding.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from lowbit.triton_kernels.flash.mainloop import softmax_step, transform
from lowbit.triton_kernels.flash.page_codes import (
    PAGE,
    find_page,
    hadamard,
    join_planes,
    plane_gain,
    plane_of,
    scales_at,
    words_at,
)
from lowbit.triton_kernels.flash.rows import VARYING, Work, key_ranges, key_span, query_rows, store_rows
from lowbit.triton_kernels.matmul.overlap import LINE
from lowbit.triton_kernels.ptx.intrinsics import INF, pass_launch_on, prefetch

HALF_RANGE = tl.constexpr(2.0**14)  # operands are scaled so that the largest is about this, near float16's top
LEAST_UNIT = tl.constexpr(2.0**-100)


@dataclass(frozen=True, eq=False)
class PagedConfig:
    """The fields of `Config` that `rows.py` reads, where `rows` counts heads, and `v_width` is whole segments."""

    rows: tl.constexpr
    keys: tl.constexpr
    v_width: tl.constexpr
    v_dim: tl.constexpr
    kv_heads: tl.constexpr
    group: tl.constexpr
    transform: tl.constexpr
    split: tl.constexpr


_STRIDES = ["q_batch_stride", "q_stride", "q_head_stride", "table_stride"]


@triton.jit(do_not_specialize=[*VARYING, *_STRIDES, "q", "table", "lengths", "pages", "is_causal"])
def attention_paged(
    q: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tensor,
    lengths: tl.tensor,
    results: tl.tuple,
    q_batch_stride: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    table_stride: tl.tensor,
    first: tl.tensor,
    first_batch_stride: tl.tensor,
    first_stride: tl.tensor,
    last: tl.tensor,
    last_batch_stride: tl.tensor,
    last_stride: tl.tensor,
    is_causal: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    inner_scale: tl.tensor,
    outer_scale: tl.tensor,
    CONFIG: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles of heads, slices of V's channels, splits). `kv_len` is the table's capacity.

    With `is_causal`, `last` is that of each sequence's last query, and the others end before it.
    """
    HEAD_TILES: tl.constexpr = (CONFIG.group + CONFIG.rows - 1) // CONFIG.rows
    V_SEGMENTS: tl.constexpr = CONFIG.v_width // V.segment
    first_head, kv_head = tl.program_id(0) % HEAD_TILES * CONFIG.rows, tl.program_id(0) // HEAD_TILES % CONFIG.kv_heads
    query = tl.program_id(0) // (HEAD_TILES * CONFIG.kv_heads)
    b, i = query // q_len, query % q_len
    row = tl.minimum(tl.arange(0, CONFIG.rows), CONFIG.group - 1 - first_head)  # spare rows repeat the last head
    first_segment = tl.program_id(1) * V_SEGMENTS if CONFIG.v_dim > CONFIG.v_width else 0
    cta = Work(batch, q_len, kv_len, splits, b, kv_head, tl.program_id(2), i * CONFIG.group + first_head)
    table += b.to(tl.int64) * table_stride
    pass_launch_on(PDL)

    q_rows = query_rows(cta, row, q, (q_batch_stride, q_stride, q_head_stride), CONFIG)
    loaded: tl.tuple = ()
    for s in tl.static_range(K.segments):
        loaded += (tl.load(q_rows[:, None] + s * K.segment + tl.arange(0, K.segment)[None, :]),)
    ends = (first, first_batch_stride, first_stride), (last, last_batch_stride, last_stride)
    first_key, start, stop = _find_keys(cta, lengths, ends, is_causal * (q_len - 1 - i), CONFIG)
    if PDL:  # the first page arrives in L2 while q is prepared
        first_page = tl.load(table + start // PAGE, start < stop, -1)
        _prefetch_page(keys, first_page, pages, kv_head, K)
        _prefetch_page(values, first_page, pages, kv_head, V)
    queries, q_unit = _as_operands(loaded, K)

    row_max, row_sum = tl.full((CONFIG.rows,), -INF, tl.float32), tl.zeros((CONFIG.rows,), tl.float32)
    accs = (tl.zeros((V.blocks * CONFIG.rows, V.width), tl.float32),) * (V_SEGMENTS * V.planes)
    # With float16 scales p is rounded before its product with them, so it must stay in range too.
    v_unit = tl.full((), 1 if V.kind == "float" else (LEAST_UNIT if V.kind == "fp8" else 1) / HALF_RANGE, tl.float32)
    for tile in range(start // CONFIG.keys, tl.where(start < stop, tl.cdiv(stop, CONFIG.keys), 0)):
        page = tl.load(table + tile // (PAGE // CONFIG.keys))
        exists, token = (page >= 0) & (page < pages), tl.arange(0, CONFIG.keys)
        slot = tile % (PAGE // CONFIG.keys) * CONFIG.keys + token
        seen = (token >= first_key - tile * CONFIG.keys) & (token < stop - tile * CONFIG.keys)
        key_page, value_page = find_page(keys, page, kv_head), find_page(values, page, kv_head)

        products = _products(queries, key_page, slot, exists, K) * q_unit[:, None]
        scores = tl.where(seen[None, :], transform(products, inner_scale, CONFIG.transform), -INF)
        p, rescale, row_max = softmax_step(scores, row_max, outer_scale)
        row_sum = row_sum * rescale + tl.sum(p, 1)

        weights, new_unit = _weights(p, v_unit, value_page, first_segment, slot, exists, seen, V_SEGMENTS, V)
        rescale, v_unit = _for_each_block(rescale[:, None] * (v_unit * _inverse(new_unit)), V.blocks), new_unit
        # An unseen slot may hold anything. Its weight is 0, which hides any code but a 16-bit NaN or Inf.
        wanted = (seen[:, None] & exists) if V.kind == "float" else exists
        new_accs: tl.tuple = ()
        for s in tl.static_range(V_SEGMENTS):
            at = words_at(value_page, first_segment + s, slot[:, None], tl.arange(0, V.width)[None, :], V)
            words = tl.load(at, wanted, 0)
            for j in tl.static_range(V.planes):
                new_accs += (tl.dot(weights[s], plane_of(words, j, V), accs[s * V.planes + j] * rescale),)
        accs = new_accs

    share = tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    for s in tl.static_range(V_SEGMENTS):
        planes: tl.tuple = ()
        for j in tl.static_range(V.planes):
            own = tl.where(_is_own(j, CONFIG.rows, V.width, V), accs[s * V.planes + j], 0.0)
            planes += (_sum_blocks(own, V.blocks) * (share / plane_gain(j, V.bits, V.kind)) * v_unit,)
        out = join_planes(planes)
        channel = (first_segment + s) * V.segment + tl.arange(0, V.segment)
        out = hadamard(out) if V.rotated else out
        store_rows(cta, row, channel, results, out, row_max * outer_scale, row_sum, CONFIG)


@triton.jit
def _find_keys(cta: Work, lengths: tl.tensor, ends: tl.tuple, before_last: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """The query's first key, and this split's keys `start ≤ j < stop`, from the start of a tile."""
    length = tl.minimum(tl.maximum(tl.load(lengths + cta.b), 0), cta.kv_len)
    first, last = key_ranges(cta, tl.arange(0, 1), ends, CONFIG)
    last = tl.minimum(last, length - 1) - before_last
    start, stop = key_span(cta, tl.where(first <= last, first // CONFIG.keys * CONFIG.keys, first), last, CONFIG)
    return tl.max(first), start, stop


@triton.jit
def _prefetch_page(pool: tl.tuple, page: tl.tensor, pages: tl.tensor, head: tl.tensor, P: tl.constexpr) -> None:
    for FIRST in tl.static_range(0, P.words, 32 * LINE // 2):
        word = FIRST + tl.arange(0, 32) * (LINE // 2)
        prefetch(find_page(pool, page, head) + word, (page >= 0) & (page < pages) & (word < P.words))


@triton.jit
def _as_operands(loaded: tl.tuple, K: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """An operand for each plane of each segment, and each head's unit: the power of two that it was divided by."""
    HEADS: tl.constexpr = loaded[0].shape[0]
    segments: tl.tuple = ()
    largest = tl.zeros((HEADS,), tl.float32)
    for s in tl.static_range(K.segments):
        segment = loaded[s].to(tl.float32)
        segments += (hadamard(segment) if K.rotated else segment,)
        largest = tl.maximum(largest, tl.max(tl.abs(segments[s]), 1))
    unit = _unit_for(largest) if K.operand == tl.float16 else tl.full((HEADS,), 1, tl.float32)

    operands: tl.tuple = ()
    for s in tl.static_range(K.segments):
        planes = (segments[s] * _inverse(unit)[:, None]).reshape(HEADS, K.planes, K.width)
        for j in tl.static_range(K.planes):
            plane = tl.sum(tl.where(tl.arange(0, K.planes)[None, :, None] == j, planes, 0.0), 1)
            plane *= plane_gain(0, K.bits, K.kind) / plane_gain(j, K.bits, K.kind)
            plane = tl.where(_is_own(j, HEADS, K.width, K), _for_each_block(plane, K.blocks), 0.0)
            if K.width < 16:  # an mma sums at least 16 channels
                plane = join_planes((plane, tl.zeros_like(plane)))
            operands += (plane.to(K.operand),)
    return operands, unit / plane_gain(0, K.bits, K.kind)


@triton.jit
def _products(queries: tl.tuple, page: tl.tensor, slot: tl.tensor, exists: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """q·k for a tile of keys, in each head's unit."""
    ROWS: tl.constexpr = queries[0].shape[0]
    word = tl.arange(0, queries[0].shape[1])[:, None]
    for s in tl.static_range(K.segments):
        words = tl.load(words_at(page, s, slot[None, :], word, K), exists if K.width >= 16 else (word < 8) & exists, 0)
        dots = tl.zeros((ROWS, slot.shape[0]), tl.float32)
        for j in tl.static_range(K.planes):
            dots = tl.dot(queries[s * K.planes + j], plane_of(words, j, K), dots)
        if K.kind != "float":
            scales = tl.load(scales_at(page, s, slot[None, :], tl.arange(0, K.blocks)[:, None], K), exists, 0.0)
            dots *= _for_each_head(scales, ROWS // K.blocks).to(tl.float32)
        if s == 0:
            total = dots
        else:
            total += dots
    return _sum_blocks(total, K.blocks)


@triton.jit
def _weights(
    p: tl.tensor,
    unit: tl.tensor,
    page: tl.tensor,
    first_segment: tl.tensor,
    slot: tl.tensor,
    exists: tl.tensor,
    seen: tl.tensor,
    SEGMENTS: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """p times the scales of each segment, and their unit. Without one, small products would underflow float16."""
    if V.kind == "float":
        weights = (p.to(V.operand),) * SEGMENTS
    else:
        scales: tl.tuple = ()
        block = tl.arange(0, V.blocks)[:, None]
        for s in tl.static_range(SEGMENTS):
            loaded = tl.load(scales_at(page, first_segment + s, slot[None, :], block, V), exists, 0.0)
            scales += (tl.where(seen[None, :], loaded, tl.zeros_like(loaded)),)
        largest = tl.abs(scales[0])
        for s in tl.static_range(1, SEGMENTS):
            largest = tl.maximum(largest, tl.abs(scales[s]))
        unit = tl.maximum(unit, _unit_for(tl.max(largest).to(tl.float32)))
        p = _for_each_block((p * _inverse(unit)).to(largest.dtype), V.blocks)
        weights = ()
        for s in tl.static_range(SEGMENTS):
            weights += ((p * _for_each_head(scales[s], p.shape[0] // V.blocks)).to(tl.float16),)
    return weights, unit


@triton.jit
def _unit_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that divides `largest`, or at least LEAST_UNIT, into `[HALF_RANGE, 2 · HALF_RANGE)`."""
    exponent = tl.maximum(largest, LEAST_UNIT).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.minimum(exponent, 0x7F000000).to(tl.float32, bitcast=True) * (1 / HALF_RANGE)


@triton.jit
def _inverse(power_of_two: tl.tensor) -> tl.tensor:
    return (0x7F000000 - power_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _is_own(J: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """For each row, the channels of plane J that lie in its block."""
    block = (J * WIDTH + tl.arange(0, WIDTH)[None, :]) // (P.segment // P.blocks)
    return block == tl.arange(0, P.blocks * HEADS)[:, None] // HEADS


@triton.jit
def _for_each_head(x: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """From a row for each block to rows (block, head). A single row is left to broadcast."""
    if x.shape[0] > 1:
        x = x[:, None, :].broadcast_to(x.shape[0], HEADS, x.shape[1]).reshape(x.shape[0] * HEADS, x.shape[1])
    return x


@triton.jit
def _for_each_block(x: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """From a row for each head to rows (block, head)."""
    if BLOCKS > 1:
        x = x[None, :, :].broadcast_to(BLOCKS, x.shape[0], x.shape[1]).reshape(BLOCKS * x.shape[0], x.shape[1])
    return x


@triton.jit
def _sum_blocks(x: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    if BLOCKS > 1:
        x = tl.sum(x.reshape(BLOCKS, x.shape[0] // BLOCKS, x.shape[1]), 0)
    return x
