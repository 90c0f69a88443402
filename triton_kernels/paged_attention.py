"""Attention over packed pages. A few queries read the codes directly, and a chunk decodes the pages once."""

from typing import Any

import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.pages import PAGE_TOKENS
from lowbit.triton_kernels.attention import RangeEnd, attend, logit_factors, range_end
from lowbit.triton_kernels.flash.config import make_config
from lowbit.triton_kernels.flash.page_codes import Pool, make_pool
from lowbit.triton_kernels.flash.paged import PagedConfig, attention_paged
from lowbit.triton_kernels.flash.rows import VARYING, load_range_end
from lowbit.triton_kernels.flash.splits import merge_splits, new_scratch
from lowbit.triton_kernels.merge_attention import Partial
from lowbit.triton_kernels.pages import adjacent, vectorised
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

FEW_QUERIES = 4  # each reads all its pages. Decoding them for `attention` moves about five times their bytes.
MAX_SPLITS = 256
MAX_V_WIDTH = 256  # the accumulators of a wider head would spill
WARPS_PER_SM = 4  # one for each scheduler. More only add partials to merge, unless the tiles are tiny.
MOST_TILE_BYTES = 16384  # of codes, so that those warps' buffers fit in an SM
STAGES = 5  # the table's loads take half of them, which leaves two buffers


@ops.paged_attention.implement("triton")
def paged_attention(plan: Plan, out: Buffer, *arguments: Any) -> None:
    _attend(plan, (out,), *arguments)


@ops.paged_attention_partial.implement("triton")
def paged_attention_partial(plan: Plan, partial: Partial, *arguments: Any) -> None:
    _attend(plan, partial, *arguments)


def _attend(plan: Plan, results: tuple[Buffer, ...], q: Buffer, *arguments: Any) -> None:
    if q.size:
        (_attend_to_codes if q.shape[1] <= FEW_QUERIES else _attend_to_decoded)(plan, results, q, *arguments)


def _attend_to_codes(
    plan: Plan,
    results: tuple[Buffer, ...],
    q: Buffer,
    keys: Buffer,
    values: Buffer,
    table: Buffer,
    lengths: Buffer,
    key_format: str,
    value_format: str,
    rotate: bool,
    first: RangeEnd,
    last: RangeEnd,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    (batch, q_len, heads, dim), (pages, kv_heads, _), v_dim = q.shape, keys.shape, results[0].shape[3]
    k, v = make_pool(key_format, keys.shape[2], rotate), make_pool(value_format, values.shape[2], rotate)
    rows, group, capacity = batch * q_len * heads, heads // kv_heads, table.shape[1] * PAGE_TOKENS
    tile_heads, tile_keys, v_width, warps_per_sm = _choose_tiles(group, k, v)
    ctas, slices = batch * q_len * kv_heads * cdiv(group, tile_heads), v_dim // v_width
    max_splits = max(1, min(plan.gpu.sms * warps_per_sm // (ctas * slices), MAX_SPLITS))
    splits = max(1, min(max_splits, table.shape[1]))

    transform, *factors = logit_factors(dim**-0.5 if scale is None else scale, soft_cap, q.dtype)
    targets = results if splits == 1 else (new_scratch(plan, rows * splits, v_dim),)
    q, table = adjacent(plan, q), adjacent(plan, table)
    plan.launch(
        attention_paged, (ctas, slices, splits),
        q, vectorised(plan, keys), vectorised(plan, values), table, adjacent(plan, lengths), targets,
        *q.strides[:3], table.strides[0], *range_end(0 if first is None else first, capacity),
        *range_end(capacity if last is None else last, capacity), int(last is None),
        batch, q_len, capacity, pages, splits, *factors,
        CONFIG=make_config(PagedConfig, tile_heads, tile_keys, v_width, v_dim, kv_heads, group, transform, splits > 1),
        K=k, V=v, num_warps=1, num_stages=STAGES,
    )  # fmt: skip
    if splits > 1:
        merge_splits(plan, targets[0], results, rows, splits, max_splits, v_dim)


def _choose_tiles(group: int, k: Pool, v: Pool) -> tuple[int, int, int, int]:
    """A CTA's heads, keys and channels of V, and how many CTAs fill an SM."""
    dim, v_dim, segment = k.dim.value, v.dim.value, v.segment.value
    v_width = max(width for width in range(segment, MAX_V_WIDTH + 1, segment) if v_dim % width == 0)
    widest = max(dim, v_width)
    token_bytes = (dim * k.bits.value + v_width * v.bits.value) // 8
    keys = PAGE_TOKENS if widest <= 128 else PAGE_TOKENS // 2
    while keys > 16 and keys * token_bytes > MOST_TILE_BYTES:
        keys //= 2
    warps = WARPS_PER_SM * (2 if keys * token_bytes <= MOST_TILE_BYTES // 4 else 1)
    return min(next_power_of_2(group), 8 if widest <= 128 else 4), keys, v_width, warps


def _attend_to_decoded(
    plan: Plan,
    results: tuple[Buffer, ...],
    q: Buffer,
    keys: Buffer,
    values: Buffer,
    table: Buffer,
    lengths: Buffer,
    key_format: str,
    value_format: str,
    rotate: bool,
    first: RangeEnd,
    last: RangeEnd,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    (batch, q_len, _, dim), capacity = q.shape, table.shape[1] * PAGE_TOKENS
    k, v = (plan.empty((batch, capacity, keys.shape[1], size), q.dtype) for size in (dim, results[0].shape[3]))
    for decoded, pool, format in ((k, keys, key_format), (v, values, value_format)):
        ops.read_pages.implementations["triton"](plan, decoded, pool, table, lengths, format, rotate, None)
    within = plan.empty((batch, q_len), "int32")
    plan.launch(
        last_within_lengths, (cdiv(batch * q_len, 128),), within, adjacent(plan, lengths),
        *range_end(capacity if last is None else last, capacity), int(last is None), batch, q_len, capacity, TILE=128,
    )  # fmt: skip
    attend(plan, results, q, k, v, first, within, scale, soft_cap)


@triton.jit(do_not_specialize=[*VARYING, "lengths", "is_causal"])
def last_within_lengths(
    out: tl.tensor,
    lengths: tl.tensor,
    last: tl.tensor,
    last_batch_stride: tl.tensor,
    last_stride: tl.tensor,
    is_causal: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    kv_len: tl.tensor,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    query = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), batch.to(tl.int64) * q_len - 1)
    b, i = query // q_len, query % q_len
    wait_for_previous_kernel(PDL)
    length = tl.minimum(tl.maximum(tl.load(lengths + b), 0), kv_len)
    last_key = load_range_end((last, last_batch_stride, last_stride), b, i, -1, length - 1)
    tl.store(out + query, last_key - is_causal * (q_len - 1 - i))
