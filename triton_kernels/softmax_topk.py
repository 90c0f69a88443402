"""Mixture-of-experts routing.

A logit and its expert's index share one unsigned key, so that keys are distinct, their order is the ranking, ties need
no branch, and each expert chosen costs one integer maximum.
"""

from typing import Any

import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.ops.softmax_topk import MAX_EXPERTS
from lowbit.triton_kernels.ptx.intrinsics import INF, next_power_of_2, padded, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

MANY_ROWS = 512
INDEX_BITS = tl.constexpr((MAX_EXPERTS - 1).bit_length())
INDEX_MASK = tl.constexpr(MAX_EXPERTS - 1)
SIGN_BIT = tl.constexpr(0x80000000)
QUIET_NAN = tl.constexpr(0x7FC00000)


@ops.softmax_topk.implement("triton")
def softmax_topk(plan: Plan, results: tuple[Buffer, ...], logits: Buffer, *options: Any) -> None:
    _route(plan, softmax_topk_kernel, logits, results, *options)


@ops.softmax_topk_dense.implement("triton")
def softmax_topk_dense(plan: Plan, out: Buffer, logits: Buffer, *options: Any) -> None:
    with plan.output_matrix(out) as rows:
        _route(plan, softmax_topk_dense_kernel, logits, (rows, rows.strides), *options)


def _route(plan: Plan, kernel: Any, logits: Buffer, outputs: tuple, k: int, ties: str, renormalize: bool) -> None:
    logits = plan.matrix(logits)
    rows, experts = logits.shape
    tile_rows, warps = (min(64, 1024 // next_power_of_2(experts)), 4) if rows >= MANY_ROWS else (1, 1)
    plan.launch(
        kernel, (cdiv(rows, tile_rows),), logits, logits.strides, *outputs, rows,
        EXPERTS=experts, K=k, PREFER_LAST=ties == "last", RENORMALIZE=renormalize, TILE_ROWS=tile_rows, num_warps=warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def softmax_topk_kernel(
    logits: tl.tensor,
    strides: tl.tuple,
    weights: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    PREFER_LAST: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, _, x, keys = _load(logits, strides, rows, EXPERTS, PREFER_LAST, TILE_ROWS)
    slot = tl.arange(0, padded(K))[None, :]
    key, chosen = tl.zeros((TILE_ROWS, 1), keys.dtype), tl.zeros((TILE_ROWS, padded(K)), keys.dtype)
    for place in tl.range(K, loop_unroll_factor=8):
        key = _next_below(keys, key)
        chosen = tl.where(slot == place, key, chosen)

    best = tl.where(slot < K, _logit_of(chosen), -INF)
    row_max = tl.max(best, 1, keep_dims=True)
    total = tl.sum(tl.exp((best if RENORMALIZE else x) - row_max), 1, keep_dims=True)
    index, valid = (chosen & INDEX_MASK).to(tl.int32), (row < rows) & (slot < K)
    tl.store(weights + row * K + slot, tl.exp(best - row_max) / total, valid)
    tl.store(indices + row * K + slot, index if PREFER_LAST else index ^ INDEX_MASK, valid)


@triton.jit(do_not_specialize=["rows"])
def softmax_topk_dense_kernel(
    logits: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    PREFER_LAST: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, expert, x, keys = _load(logits, strides, rows, EXPERTS, PREFER_LAST, TILE_ROWS)
    key = tl.max(keys, 1, keep_dims=True)
    terms = tl.exp(x - _logit_of(key))
    for _ in tl.range(K - 1, loop_unroll_factor=8):
        key = _next_below(keys, key)

    chosen = keys >= key
    total = tl.sum(tl.where(chosen, terms, 0.0) if RENORMALIZE else terms, 1, keep_dims=True)
    tl.debug_barrier()  # in place, every warp must have read its copy of a small tile before one overwrites it
    target = out + row * out_strides[0] + expert.to(tl.int64) * out_strides[1]
    tl.store(target, tl.where(chosen, terms / total, 0.0), (row < rows) & (expert < EXPERTS))


@triton.jit
def _load(
    logits: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PREFER_LAST: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This CTA's rows, the experts, their float32 logits padded with −Inf, and their keys padded with 0."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    expert = tl.arange(0, padded(EXPERTS))[None, :]
    source = logits + row * strides[0] + expert.to(tl.int64) * strides[1]
    x = tl.where(expert < EXPERTS, tl.load(source, (row < rows) & (expert < EXPERTS), 0.0).to(tl.float32), -INF)

    # From sign and magnitude to two's complement, which makes −0 equal +0, and then to an unsigned order.
    bits = x.to(tl.int32, bitcast=True)
    rank = tl.where(x != x, QUIET_NAN, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    rank = rank.to(tl.uint32, bitcast=True) ^ SIGN_BIT
    if logits.dtype.element_ty == tl.float32:  # a widened 16-bit float has room for the index already
        rank = rank.to(tl.uint64) << INDEX_BITS
    tie_break = expert if PREFER_LAST else expert ^ INDEX_MASK
    return row, expert, x, tl.where(expert < EXPERTS, rank | tie_break.to(rank.dtype), 0)


@triton.jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    rank = key >> INDEX_BITS
    if key.dtype == tl.uint32:
        rank = rank << INDEX_BITS
    signed = (rank.to(tl.uint32) ^ SIGN_BIT).to(tl.int32, bitcast=True)
    magnitude = tl.abs(signed).to(tl.float32, bitcast=True)
    return tl.where(signed < 0, -magnitude, magnitude)


@triton.jit
def _next_below(keys: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Each row's largest key below `key`, or its largest of all when `key` is 0.

    Unsigned subtraction wraps the smaller keys around to the largest values, in order, above those already taken.
    """
    return key + tl.max(keys - key, 1, keep_dims=True)
