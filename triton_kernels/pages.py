"""Quantises keys and values into pages, and decodes them again."""

import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.pages import PAGE_TOKENS
from lowbit.triton_kernels.flash.page_codes import (
    PAGE,
    find_page,
    hadamard,
    join_planes,
    make_pool,
    plane_gain,
    plane_of,
    scales_at,
    words_at,
)
from lowbit.triton_kernels.ptx.intrinsics import padded, wait_for_previous_kernel
from lowbit.triton_kernels.quantize import block_codes, largest_magnitude, reciprocal_or_zero
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

WRITTEN_HEADS, READ_TOKENS = 8, 8  # by one CTA
LARGEST_FP8 = tl.constexpr(448.0)


@ops.write_pages.implement("triton")
def write_pages(
    plan: Plan,
    _: None,
    k: Buffer,
    v: Buffer,
    keys: Buffer,
    values: Buffer,
    table: Buffer,
    slots: Buffer,
    key_format: str,
    value_format: str,
    rotate: bool,
) -> None:
    (batch, seq, heads), table = k.shape[:3], adjacent(plan, table)
    k, v, targets = adjacent(plan, k), adjacent(plan, v), (vectorised(plan, keys), vectorised(plan, values))
    plan.launch(
        quantize_into_pages, (batch * seq, cdiv(heads, WRITTEN_HEADS), 2),
        (k, *k.strides[:3]), (v, *v.strides[:3]), *targets, table, table.strides[0], slots, *slots.broadcast_strides(),
        seq, heads, table.shape[1], keys.shape[0],
        K=make_pool(key_format, keys.shape[2], rotate), V=make_pool(value_format, values.shape[2], rotate),
        HEADS=WRITTEN_HEADS, enable_fp_fusion=False,  # every rounding is the reference's
    )  # fmt: skip
    for pool, (target, *_strides) in zip((keys, values), targets):
        if target is not pool:
            plan.copy(pool, target)


@ops.read_pages.implement("triton")
def read_pages(
    plan: Plan, out: Buffer, pool: Buffer, table: Buffer, lengths: Buffer, format: str, rotate: bool, _: str | None
) -> None:
    (batch, capacity, heads), table = out.shape[:3], adjacent(plan, table)
    constants = make_pool(format, pool.shape[2], rotate)
    plan.launch(
        decode_pages, (batch * capacity // READ_TOKENS * heads, constants.segments.value),
        out, vectorised(plan, pool), table, table.strides[0], adjacent(plan, lengths),
        heads, capacity // PAGE_TOKENS, pool.shape[0], P=constants, TOKENS=READ_TOKENS, num_warps=1,
    )  # fmt: skip


def adjacent(plan: Plan, x: Buffer) -> Buffer:
    """With a stride of 1 on its last axis."""
    return x if x.strides[-1] == 1 or x.shape[-1] == 1 else plan.contiguous(x)


def vectorised(plan: Plan, pool: Buffer) -> tuple[Buffer, int, int]:
    """A pool as `find_page` takes it. One that cannot be read 16 bytes at a time is copied."""
    if not (pool.is_aligned and pool.strides[2] == 1 and pool.strides[0] % 16 == pool.strides[1] % 16 == 0):
        pool = plan.copy(plan.empty(pool.shape, pool.dtype), pool)
    return pool, pool.strides[0], pool.strides[1]


_TABLE = ["table", "table_stride", "heads", "columns", "pages"]


@triton.jit(do_not_specialize=[*_TABLE, "slots", "slots_batch_stride", "slots_stride", "seq"])
def quantize_into_pages(
    k: tl.tuple,
    v: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    slots_batch_stride: tl.tensor,
    slots_stride: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA takes a few heads of one token's keys, or of its values."""
    b, s = (tl.program_id(0) // seq).to(tl.int64), (tl.program_id(0) % seq).to(tl.int64)
    # Attention follows. Started beside another kernel, its one wave of CTAs can spread unevenly and take 40% longer.
    wait_for_previous_kernel(PDL)
    slot = tl.load(slots + b * slots_batch_stride + s * slots_stride).to(tl.int64)
    place = table + b * table_stride, columns, pages, slot
    if tl.program_id(2) == 0:
        _write_heads(k, b, s, keys, place, heads, K, HEADS)
    else:
        _write_heads(v, b, s, values, place, heads, V, HEADS)


@triton.jit
def _write_heads(
    source: tl.tuple,
    b: tl.tensor,
    s: tl.tensor,
    pool: tl.tuple,
    place: tl.tuple,
    heads: tl.tensor,
    P: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """With a row for each segment of each head."""
    SEGMENTS: tl.constexpr = padded(P.segments)
    ROWS: tl.constexpr = HEADS * SEGMENTS
    x, batch_stride, stride, head_stride = source
    table, columns, pages, slot = place
    row = tl.arange(0, ROWS)[:, None]
    head, segment = tl.program_id(1) * HEADS + row // SEGMENTS, row % SEGMENTS
    valid, channel = (head < heads) & (segment < P.segments), segment * P.segment + tl.arange(0, P.segment)[None, :]
    x = tl.load(x + b * batch_stride + s * stride + head.to(tl.int64) * head_stride + channel, valid, 0.0)
    page = tl.load(table + slot // PAGE, (slot >= 0) & (slot // PAGE < columns), -1)
    valid &= (page >= 0) & (page < pages)
    page, slot = find_page(pool, page, head), (slot % PAGE).to(tl.int32)

    x = hadamard(x.to(tl.float32)) if P.rotated else x.to(tl.float32)
    if P.kind == "float":
        codes = x.to(P.operand).to(tl.int16, bitcast=True).to(tl.int32)
    elif P.kind == "fp8":
        codes, scale = _fp8_codes(x.reshape(HEADS, SEGMENTS * P.segment))
        scale = scale.broadcast_to(HEADS, SEGMENTS).reshape(ROWS, 1)
        tl.store(scales_at(page, segment, slot, 0, P), scale, valid & (segment == 0))
    else:
        codes, scale = block_codes(x.reshape(ROWS * P.blocks, P.segment // P.blocks), P.rule)
        codes = (codes + P.zero) & (2**P.bits - 1)
        at = scales_at(page, segment, slot, tl.arange(0, P.blocks)[None, :], P)
        tl.store(at, scale.reshape(ROWS, P.blocks).to(tl.float16), valid)
    fields = codes.reshape(ROWS, P.planes, P.width) << (tl.arange(0, P.planes) * P.bits)[None, :, None]
    tl.store(words_at(page, segment, slot, tl.arange(0, P.width)[None, :], P), tl.sum(fields, 1).to(tl.int16), valid)


@triton.jit
def _fp8_codes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's E4M3 codes and its scale. They are rounded by a sum, since sm_80 has no instruction for it."""
    largest = largest_magnitude(x)
    scale = tl.div_rn(largest, tl.full(largest.shape, LARGEST_FP8, tl.float32))
    magnitude = tl.minimum(tl.abs(x) * reciprocal_or_zero(scale), LARGEST_FP8)
    binade = (tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    nearest = (magnitude + binade * 2.0**20) - binade * 2.0**20
    codes = (nearest * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> 7 & 0x7F
    return tl.where(x < 0, codes | 0x80, codes), scale + 0 * largest  # an Inf gives a NaN scale


@triton.jit(do_not_specialize=[*_TABLE, "lengths"])
def decode_pages(
    out: tl.tensor,
    pool: tl.tuple,
    table: tl.tensor,
    table_stride: tl.tensor,
    lengths: tl.tensor,
    heads: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    P: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA takes one segment of one head, for a few tokens."""
    TILES: tl.constexpr = PAGE // TOKENS
    head, tile, segment = tl.program_id(0) % heads, tl.program_id(0) // heads, tl.program_id(1)
    b, column = tile // TILES // columns, tile // TILES % columns
    slot = tile % TILES * TOKENS + tl.arange(0, TOKENS)[:, None]
    wait_for_previous_kernel(PDL)
    page = tl.load(table + b.to(tl.int64) * table_stride + column)
    live = (page >= 0) & (page < pages) & (column * PAGE + slot < tl.load(lengths + b))
    page = find_page(pool, page, head)

    words = tl.load(words_at(page, segment, slot, tl.arange(0, P.width)[None, :], P), live, 0)
    planes: tl.tuple = ()
    for j in tl.static_range(P.planes):
        planes += (plane_of(words, j, P).to(tl.float32) * (1 / plane_gain(j, P.bits, P.kind)),)
    x = join_planes(planes)
    if P.kind != "float":
        scales = tl.load(scales_at(page, segment, slot, tl.arange(0, P.blocks)[None, :], P), live, 0.0)
        x = x.reshape(TOKENS, P.blocks, P.segment // P.blocks) * scales.to(tl.float32)[:, :, None]
        x = x.reshape(TOKENS, P.segment)
    row = ((tile // TILES).to(tl.int64) * PAGE + slot) * heads + head
    channel = segment * P.segment + tl.arange(0, P.segment)[None, :]
    tl.store(out + row * P.dim + channel, hadamard(x) if P.rotated else x)
