"""The inner loop of attention: an online softmax of a tile of rows over the keys."""

import math

import triton
import triton.language as tl

from lowbit.triton_kernels.ptx.intrinsics import INF, fast_tanh, is_finite, rescale_if_needed, tanh

LOG2_E = tl.constexpr(math.log2(math.e))
LARGEST_TF32 = tl.constexpr(float.fromhex("0x1.ffcp127"))


@triton.jit
def mainloop(
    queries: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    span: tl.tuple,
    ranges: tl.tuple,
    factors: tl.tuple,
    CONFIG: tl.constexpr,
    ZERO_NON_FINITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Σ p·V, the largest score, and Σ p, over the keys `start ≤ j < stop`.

    A masked key has p = 0, but 0 · NaN would still reach the row. ZERO_NON_FINITE is the slow second pass for that: it
    zeroes the non-finite values of V, which changes no bit of a row that masks them. `sees_non_finite` finds the rows
    that do not.
    """
    start, stop = span
    first, last = ranges
    inner_scale, outer_scale = factors
    acc = tl.zeros((CONFIG.rows, CONFIG.v_width), tl.float32)
    row_max, row_sum = tl.full((CONFIG.rows,), -INF, tl.float32), tl.zeros((CONFIG.rows,), tl.float32)
    common_first, common_last = tl.max(first), tl.min(last)

    for at in tl.range(start, stop, CONFIG.keys, num_stages=1 if ZERO_NON_FINITE else None):
        scores = transform(_products(queries, keys, at, stop, CONFIG), inner_scale, CONFIG.transform)
        if (at < common_first) | (at + CONFIG.keys - 1 > common_last):  # only tiles at the edges need a mask
            scores = tl.where(in_range(tl.arange(0, CONFIG.keys), first - at, last - at), scores, -INF)
        p, rescale, row_max = softmax_step(scores, row_max, outer_scale)

        v = _load_values(values, at, stop, CONFIG)
        if ZERO_NON_FINITE:
            v = tl.where(is_finite(v), v, tl.zeros_like(v))
        if CONFIG.float32:
            acc = acc * rescale[:, None] + _float32_dot(p, v)
        elif CONFIG.v_width >= 256 and CONFIG.rows > 16:  # wide heads skip rescaling when the maximum is unchanged
            acc = tl.dot(p.to(v.dtype), v, rescale_if_needed(acc, rescale[:, None], 128))
        else:
            acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        row_sum = row_sum * rescale + tl.sum(p, 1)
    return acc, row_max, row_sum


@triton.jit
def softmax_step(
    scores: tl.tensor, row_max: tl.tensor, outer_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's p, the factor that rescales the sums so far, and the new largest score.

    p = exp(outer_scale · (score − largest)). Subtracting before scaling makes the largest p exactly 1.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = tl.where(new_max == -INF, 0.0, new_max)  # a row that has seen no key yet
    return (
        tl.exp2((scores - shift[:, None]) * (outer_scale * LOG2_E)),
        tl.exp2((row_max - shift) * (outer_scale * LOG2_E)),
        new_max,
    )


@triton.jit
def sees_non_finite(values: tl.tuple, span: tl.tuple, ranges: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """For each row, whether its range holds a V that is not finite."""
    start, stop = span
    first, last = ranges
    found = tl.zeros((CONFIG.rows,), tl.int32)
    for at in tl.range(start, stop, CONFIG.keys, num_stages=1):
        bad_key = tl.min(is_finite(_load_values(values, at, stop, CONFIG)).to(tl.int32), 1) == 0
        seen = in_range(tl.arange(0, CONFIG.keys), first - at, last - at)
        found |= tl.max((bad_key[None, :] & seen).to(tl.int32), 1)
    return found != 0


@triton.jit
def in_range(j: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    return (j[None, :] >= first[:, None]) & (j[None, :] <= last[:, None])


@triton.jit
def _load_values(values: tl.tuple, at: tl.tensor, stop: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    start = tl.program_id(1) * CONFIG.v_width if CONFIG.v_dim > CONFIG.v_width else 0
    return _load_keys(values, at, stop, start, CONFIG.v_dim, CONFIG.v_width, CONFIG)


@triton.jit
def load_queries(rows: tl.tensor, stride: tl.tensor, start: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    channel = start + tl.arange(0, CONFIG.k_width)[None, :]
    return tl.load(rows[:, None] + channel.to(tl.int64) * stride, channel < CONFIG.dim, 0.0)


@triton.jit
def _load_keys(
    source: tl.tuple,
    at: tl.tensor,
    stop: tl.tensor,
    start: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """A tile of K or V, from key `at` and channel `start` on. TMA reads keys past `stop`, and pointers do not."""
    base, strides, b, kv_head = source
    if CONFIG.tma:
        tile = base.load([b, at, kv_head, start]).reshape(CONFIG.keys, WIDTH)
    else:
        j, channel = tl.arange(0, CONFIG.keys)[:, None], start + tl.arange(0, WIDTH)[None, :]
        base += b.to(tl.int64) * strides[0] + tl.cast(at, tl.int64) * strides[1] + kv_head.to(tl.int64) * strides[2]
        offsets = j.to(tl.int64) * strides[1] + channel.to(tl.int64) * strides[3]
        tile = tl.load(base + offsets, (j < stop - at) & (channel < DIM), 0.0)
    return tile


@triton.jit
def _products(queries: tl.tuple, keys: tl.tuple, at: tl.tensor, stop: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """q·k for a tile of keys. Queries too wide to be held are read again, a slice of channels at a time."""
    held, rows, stride = queries
    if CONFIG.dim <= CONFIG.k_width:
        products = _dot(held, _load_keys(keys, at, stop, 0, CONFIG.dim, CONFIG.k_width, CONFIG).T, CONFIG)
    else:
        products = tl.zeros((CONFIG.rows, CONFIG.keys), tl.float32)
        for start in range(0, CONFIG.dim, CONFIG.k_width):
            k = _load_keys(keys, at, stop, start, CONFIG.dim, CONFIG.k_width, CONFIG)
            products += _dot(load_queries(rows, stride, start, CONFIG), k.T, CONFIG)
    return products


@triton.jit
def transform(products: tl.tensor, inner_scale: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "fast tanh":
        products = fast_tanh(products * inner_scale)
    elif KIND == "tanh":
        products = tanh(products * inner_scale)
    elif KIND == "scale":
        products *= inner_scale
    return products


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return _float32_dot(a, b) if CONFIG.float32 else tl.dot(a, b)


@triton.jit
def _float32_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Float32 precision from TF32 tensor cores: with each operand as high + low, only low · low is left out.

    Unlike Triton's "tf32x3", this skips the low part of a 16-bit operand, and the largest float32 stays finite.
    """
    a_high, b_high = _high_part(a), _high_part(b)
    result = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    if a.dtype == tl.float32:
        result = tl.dot(a - a_high, b_high, result, input_precision="tf32")
    if b.dtype == tl.float32:
        result = tl.dot(a_high, b - b_high, result, input_precision="tf32")
    return tl.dot(a_high, b_high, result, input_precision="tf32")


@triton.jit
def _high_part(x: tl.tensor) -> tl.tensor:
    """The nearest finite TF32, which holds any 16-bit float exactly. A float32 NaN or Inf stays in the low part."""
    if x.dtype == tl.float32:
        bits = tl.clamp(x, -LARGEST_TF32, LARGEST_TF32).to(tl.int32, bitcast=True)
        high = ((bits + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    else:
        high = x.to(tl.float32)
    return high
