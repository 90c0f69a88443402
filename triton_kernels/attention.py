"""Flash attention with a range of keys for each query, grouped heads and a soft cap. The kernels are in `flash/`."""

from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.triton_kernels.flash import specialised
from lowbit.triton_kernels.flash.config import (
    FEW_ROWS,
    SPECIALISED,
    Config,
    Tiles,
    choose_tiles,
    make_config,
    needs_float32,
)
from lowbit.triton_kernels.flash.portable import attention_portable
from lowbit.triton_kernels.flash.splits import count_splits, merge_splits, new_scratch, splits_to_fill_gpu
from lowbit.triton_kernels.merge_attention import Partial
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

RangeEnd = Buffer | int | None

MIN_OUTER_SCALE = 2.0**-100
# The portable kernel starts some 4 µs sooner, which wins up to one wave of jobs of this many keys and narrow heads.
SHORT_KEYS = 512


@ops.attention.implement("triton")
def attention(plan: Plan, out: Buffer, *arguments: Any) -> None:
    attend(plan, (out,), *arguments)


@ops.attention_partial.implement("triton")
def attention_partial(plan: Plan, partial: Partial, *arguments: Any) -> None:
    attend(plan, partial, *arguments)


def attend(
    plan: Plan,
    results: tuple[Buffer, ...],
    q: Buffer,
    k: Buffer,
    v: Buffer,
    first: RangeEnd,
    last: RangeEnd,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, v_dim) = q.shape, v.shape
    rows = batch * q_len * heads
    if not rows:
        return
    gpu, group = plan.gpu, heads // kv_heads
    float32, few_rows = needs_float32(q.dtype, k.dtype), q_len * group <= FEW_ROWS
    tma = not (few_rows or float32) and plan.hopper and _tma_can_read(k) and _tma_can_read(v)
    jobs = batch * kv_heads * cdiv(q_len * group, SPECIALISED["rows"])
    short = jobs <= gpu.sms and jobs * kv_len <= gpu.sms * SHORT_KEYS and max(dim, v_dim) <= 128
    portable = plan.interpreted or plan.overrides.kernel == "portable"
    specialise = tma and dim % 8 == 0 and not portable and (not short or plan.overrides.kernel == "specialised")
    tiles = choose_tiles(gpu, few_rows, q.dtype, k.dtype, dim, v_dim, specialise)
    ctas, slices = batch * kv_heads * cdiv(q_len * group, tiles.rows), max(1, cdiv(v_dim, tiles.v_width))
    max_splits = splits_to_fill_gpu(gpu, tiles, ctas * slices)
    splits = count_splits(max_splits, rows, kv_len, static_cache=q_len == 1 and isinstance(last, Buffer))

    transform, *factors = logit_factors(dim**-0.5 if scale is None else scale, soft_cap, q.dtype)
    reads_masked_keys = tma or q_len > 1  # one query's rows share a range, and only TMA reads past it
    config = make_config(
        Config, *tiles[:4], dim, v_dim, kv_heads, group, transform, float32, tma, reads_masked_keys, splits > 1
    )

    sources = (_descriptor(k, tiles, tiles.k_width), _descriptor(v, tiles, tiles.v_width)) if tma else (k, v)
    targets = results if splits == 1 else (new_scratch(plan, rows * splits, v_dim),)
    if tiles.specialised and not _tma_can_read(q):  # that kernel copies q in 16-byte pieces too
        q = plan.copy(plan.empty(q.shape, q.dtype), q)
    arguments = (
        *(q, *sources, targets, q.strides, k.strides, v.strides),
        *((0, 0, 0) if first is None else range_end(first, kv_len)),
        *((kv_len - q_len, 0, 1) if last is None else range_end(last, kv_len)),
        *(batch, q_len, kv_len, splits, *factors),
    )
    if tiles.specialised:
        specialised.launch_specialised(plan, ctas * splits, *arguments, CONFIG=config, num_warps=tiles.warps)
    else:
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
        plan.launch(attention_portable, (ctas * splits, slices), *arguments, CONFIG=config, **options)
    if splits > 1:
        merge_splits(plan, targets[0], results, rows, splits, max_splits, v_dim)


def logit_factors(scale: float, soft_cap: float | None, dtype: str) -> tuple[str, float, float]:
    """A logit is `outer · transform(inner · q·k)`. `outer` is applied after the maximum, so it must be positive."""
    if soft_cap:
        return "tanh" if dtype == "float32" else "fast tanh", scale / soft_cap, soft_cap
    return ("none", 1.0, scale) if scale >= MIN_OUTER_SCALE else ("scale", scale, 1.0)


def range_end(end: Buffer | int, kv_len: int) -> tuple[Any, int, int]:
    """A table or a number, with its strides over the batch and the queries."""
    if isinstance(end, Buffer):
        return end, *end.broadcast_strides()
    return max(-1, min(end, kv_len)), 0, 0


def _tma_can_read(x: Buffer) -> bool:
    """Channels must be contiguous, and all else at multiples of 16 bytes."""
    *outer, inner = x.strides
    aligned = x.is_aligned and all(0 < stride < 2**39 and stride % 8 == 0 for stride in outer)
    return inner == 1 and aligned and x.size > 0


def _descriptor(x: Buffer, tiles: Tiles, width: int) -> Any:
    layout = x, list(x.shape), list(x.strides), [1, tiles.keys, 1, width]
    return specialised.descriptor(*layout) if tiles.specialised else TensorDescriptor(*layout)
