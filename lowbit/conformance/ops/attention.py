"""The cases of `attention` and `attention_partial`. What they may return is in `attention_bounds`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowbit import ops
from lowbit.arrays import BFLOAT16
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.ops.attention_bounds import expect_partial, key_ranges, keys_seen
from lowbit.conformance.plain import Plain

FLOAT32: np.dtype = np.dtype(np.float32)
FLOAT16: np.dtype = np.dtype(np.float16)


class Shape(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int


# A kernel tiles over q_len · heads / kv_heads rows, and splits 512 keys or more among programs when it has few tiles.
HALF_PRECISION_SHAPES = (
    Shape(2, 1, 129, 4, 2, 128, 128),
    Shape(1, 1, 800, 8, 2, 256, 256),
    Shape(2, 3, 513, 5, 1, 96, 96),
    Shape(2, 2, 65, 2, 1, 512, 512),
    Shape(1, 1, 63, 32, 1, 64, 64),
    Shape(1, 4, 31, 4, 1, 48, 64),
    Shape(2, 33, 200, 4, 2, 128, 128),
    Shape(1, 65, 127, 2, 1, 256, 256),
    Shape(1, 17, 520, 2, 2, 192, 128),
    Shape(1, 31, 33, 2, 1, 512, 300),
    Shape(1, 43, 64, 6, 2, 80, 72),
    Shape(2, 70, 40, 1, 1, 36, 20),
)
HALF_CACHE_SHAPES = (
    Shape(2, 1, 33, 4, 2, 16, 16),
    Shape(1, 1, 515, 4, 1, 128, 128),
    Shape(2, 2, 64, 2, 1, 256, 256),
    Shape(1, 2, 4200, 2, 1, 16, 16),
    Shape(1, 65, 65, 2, 2, 72, 130),
)
FLOAT32_CACHE_SHAPES = (
    Shape(2, 2, 129, 2, 1, 8, 8),
    Shape(1, 5, 31, 2, 1, 512, 512),
    Shape(2, 33, 47, 2, 1, 24, 7),
    Shape(1, 18, 32, 3, 3, 1, 1),
)
# So few terms that the bound stays far below the error of TF32.
SHORT_SHAPES = (Shape(3, 2, 9, 4, 2, 8, 8), Shape(2, 9, 12, 4, 2, 16, 16))
ROUND_SHAPES = tuple(
    Shape(*sizes, dim, dim)
    for sizes in ((1, 128, 128, 2, 2), (2, 64, 64, 4, 2), (2, 1, 256, 8, 2))
    for dim in (64, 128)
)
EMPTY_SHAPES = (
    Shape(2, 3, 0, 2, 1, 8, 8),
    Shape(0, 3, 4, 2, 1, 8, 8),
    Shape(1, 0, 4, 2, 1, 8, 8),
    Shape(1, 3, 4, 0, 0, 8, 8),
    Shape(1, 3, 4, 2, 1, 8, 0),
)
# A shape, with the dtypes of q and of the cache that it may take.
REGIMES: tuple[tuple[Shape, list[tuple[np.dtype, np.dtype]]], ...] = (
    *((shape, [(BFLOAT16, BFLOAT16), (FLOAT16, FLOAT16)]) for shape in HALF_PRECISION_SHAPES),
    *((shape, [(FLOAT32, BFLOAT16), (FLOAT32, FLOAT16), (BFLOAT16, FLOAT16)]) for shape in HALF_CACHE_SHAPES),
    *((shape, [(FLOAT32, FLOAT32), (FLOAT32, FLOAT32), (FLOAT16, FLOAT32)]) for shape in FLOAT32_CACHE_SHAPES),
    *((shape, [(FLOAT32, FLOAT32)]) for shape in SHORT_SHAPES),
)

# Of q, k and v. In "far", a query's logits are all hugely negative, or all hugely positive.
TEXTURES: dict[str, tuple[str | None, ...]] = {
    "smooth": ("normal", "normal", None),
    "hostile": (None, None, None),
    "far": ("positive", "positive", "normal"),
    **dict.fromkeys(("tiny", "huge"), ("normal",) * 3),
    **dict.fromkeys(("range ends", "uniform"), ("integers",) * 3),
}
# The size of each array, as an exponent in float16 and one in the other types. With "tiny" and "huge", `scale` brings
# the logits back to about 1.
EXPONENTS = {
    "tiny": {"q": (-18, -45), "k": (-18, -45), "v": (-18, -90)},
    "huge": {"q": (13, 45), "k": (13, 45), "v": (14, 100)},
    "far": {"q": (12, 55), "k": (12, 55), "v": (3, 3)},
}


def cases(draw: Draw) -> Arguments:
    shape, dtypes = draw.in_turn(*REGIMES, (draw.one_of(*EMPTY_SHAPES), [(FLOAT32, FLOAT32), (BFLOAT16, BFLOAT16)]))
    shape = draw.sizes(shape, *ROUND_SHAPES)
    ranges = draw.in_turn(*["causal", "window", "numbers"] * 2, "padding", "scattered", "reversed")
    values = draw.in_turn(*["smooth"] * 4, "tiny", "huge", "far", "far", "hostile", "range ends", "uniform")
    spoilt = draw.in_turn("nothing", "unseen keys", "unseen keys", "a few elements", "a few elements")
    soft_cap = draw.in_turn(None, None, 0.0, 2.0, 2.0, 50.0, 50.0, 1e30, draw.one_of(1e-30, 1e30))
    scale = draw.in_turn(None, None, None, 0.11, -0.07, 0.0)
    q_dtype, kv_dtype = draw.one_of(*dtypes)

    first, last = _ranges(draw, ranges, shape)
    ends = key_ranges(first, last, shape.batch, shape.q_len, shape.kv_len)
    q_size = 0.0 if values == "uniform" else 30.0 if soft_cap == 50 else 2.0  # logits on which the cap has an effect
    k_size, v_size = 1.0, 8.0
    if values == "uniform" and draw.chance(0.5):
        q_size, scale = 2.0, 0.0
    if values in EXPONENTS:
        q_size, k_size, v_size = (
            2.0 ** EXPONENTS[values][name][dtype != FLOAT16]
            for name, dtype in zip("qkv", (q_dtype, kv_dtype, kv_dtype))
        )
        soft_cap = soft_cap if soft_cap == 2 and values != "far" else None
        scale = 2 / (q_size * k_size * shape.dim**0.5)
        if values == "far":
            scale = draw.one_of(None, min(1e30, 1e35 / (q_size * k_size * shape.dim)))
    q_texture, k_texture, v_texture = TEXTURES[values]
    q = draw.floats((shape.batch, shape.q_len, shape.heads, shape.dim), q_dtype, texture=q_texture, scale=q_size)
    k = draw.floats((shape.batch, shape.kv_len, shape.kv_heads, shape.dim), kv_dtype, texture=k_texture, scale=k_size)
    v = draw.floats((*k.shape[:3], shape.v_dim), kv_dtype, texture=v_texture, scale=v_size)
    if values == "smooth" and soft_cap and shape.q_len * shape.heads > 1:
        q[:, -1:, -1:] *= q.dtype.type(128)  # far past the cap, where a tanh made of exp overflows
    if values == "far":
        q *= np.resize([-1, -1, 1], (*q.shape[:3], 1)).astype(q.dtype)
    if values == "range ends" and shape.dim >= 6:
        _point_at_range_ends(draw, q, k, *ends)
        scale, soft_cap = 256.0, None
    if spoilt == "unseen keys":
        _spoil_unseen(draw, q, k, v, keys_seen(*ends, shape.kv_len))
    elif spoilt == "a few elements":
        q, k, v = (draw.sprinkle(x, [np.nan, np.nan, np.inf, -np.inf], _few(draw, x)) for x in (q, k, v))
        q[ends[0] > ends[1], ::2] = np.nan  # an empty range must hide it
    if values in ("far", "uniform") and shape.batch * shape.kv_heads > 1 and q.size and v.size:
        # A probability of zero must not hide a NaN in a value, nor a query of zeros one in a key.
        (v if values == "far" else k)[-1, min(ends[0][-1, -1], shape.kv_len - 1), -1, 0] = np.nan
    return {"q": q, "k": k, "v": v, "first": first, "last": last, "scale": scale, "soft_cap": soft_cap}


def partial_cases(draw: Draw) -> Arguments:
    arguments = cases(draw)
    q, v, first, last = (arguments[name] for name in ("q", "v", "first", "last"))
    q_len, kv_len = q.shape[1], v.shape[1]
    last = np.arange(kv_len - q_len, kv_len, dtype=np.int32) if last is None else last
    if np.shape(last)[-1:] == (q_len,) and q_len > 1 and kv_len > 2:
        # The last query averages two values. Its probabilities need no rounding, which would hide a rounded `out`.
        first = np.zeros_like(last) if first is None else first
        q[:, -1], first[..., -1], last[..., -1] = 0, kv_len - 3, kv_len - 2
        v[:, -3:-1] = draw.floats(v[:, -3:-1].shape, v.dtype, texture="normal")
    return arguments | {"first": first, "last": last}


def expect(q: np.ndarray, **arguments: Any) -> list[tuple[Expected]]:
    [(out, _, _)] = expect_partial(q, **arguments)
    return [(replace(out, dtype=q.dtype),)]


def _ranges(draw: Draw, kind: str, shape: Shape) -> tuple[Any, Any]:
    batch, q_len, kv_len = shape[:3]
    match kind:
        case "causal":
            return None, None
        case "window":
            window = draw.one_of(1, 3, 17, 64, 65, kv_len // 2)
            return np.arange(kv_len - q_len, kv_len, dtype=draw.one_of(np.int32, np.int64)) - window + 1, None
        case "reversed":  # a tile's first and last queries do not bound its keys
            last = np.linspace(kv_len - 1, 0, q_len).astype(np.int32)
            return last - draw.one_of(2, 40), last
        case "padding":
            first = draw.integers((batch, 1), draw.one_of(np.uint8, np.int16), 0, min(kv_len // 3, 255))
            return first, draw.integers((batch, 1), np.uint32, kv_len // 3, kv_len, edges=(0, 2**32 - 1))
        case "scattered":  # some are empty, and some lie partly or wholly outside the keys
            edges = (-(2**32), 2**32 + 1, -1, 0, 31, 32, 63, 64, kv_len - 1, kv_len)
            first = draw.integers((batch, q_len), np.int64, -5, 2 * kv_len // 3, edges=edges)
            return first, draw.integers((batch, q_len), np.int64, kv_len // 3, kv_len + 5, edges=edges)
    return draw.one_of(0, 1, 3, -(2**40), kv_len // 2), draw.one_of(kv_len - 2, 2**40, kv_len // 2, 0, 0, -1)


def _point_at_range_ends(draw: Draw, q: np.ndarray, k: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
    """Make q·k = j − last for some heads and first − j for the others, so that a large scale picks that one key."""

    def terms(index: np.ndarray) -> np.ndarray:  # hexadecimal, so that every float type holds them
        return index[..., None] & np.array([0xF, 0xF0, 0xF00])

    sign = draw.random.choice([-1, 1], q.shape[:3])
    target = np.where(sign > 0, last[..., None], first[..., None])
    channels = draw.random.permutation(q.shape[3])[:6]
    q[:] = 0
    q[..., channels[:3]], k[..., channels[:3]] = sign[..., None], terms(np.arange(k.shape[1]))[:, None]
    q[..., channels[3:]], k[..., channels[3:]] = -sign[..., None] * terms(target), 1


def _spoil_unseen(draw: Draw, q: np.ndarray, k: np.ndarray, v: np.ndarray, seen: np.ndarray) -> None:
    """Fill the keys that no query sees, and the queries that see no key, as `torch.empty` might."""
    for x, unseen in ((q, ~seen.any(axis=2)), (k, ~seen.any(axis=1)), (v, ~seen.any(axis=1))):
        largest = np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype))
        x[unseen] = draw.one_of(np.nan, np.nan, np.inf, largest)
    v[:, -1:, :1] = np.nan  # under a causal range, only the last query may notice


def _few(draw: Draw, x: np.ndarray) -> int:
    """So few that some heads usually stay clean."""
    return int(draw.chance(0.6 if x.shape[0] * x.shape[2] > 1 else 0.3))


def plain(given: Plain) -> Arguments:
    """A benchmark gets one step of decoding."""
    q_len, kv_len, dim = given.size(4, 1), given.size(64, 2048), given.size(64, 128)
    q = given.normal(given.rows, q_len, given.size(4, 32), dim)
    k, v = (given.normal(given.rows, kv_len, given.size(2, 8), dim) for _ in "kv")
    last = np.arange(kv_len - q_len, kv_len, dtype=np.int32)
    first, soft_cap = (last - 31, 50.0) if given.options else (None, None)
    return {"q": q, "k": k, "v": v, "first": first, "last": last, "scale": None, "soft_cap": soft_cap}


AXES = {
    "q": "batch q_len heads dim",
    "k": "batch kv_len kv_heads dim",
    "v": "batch kv_len kv_heads v_dim",
    "first": "batch q_len",
    "last": "batch q_len",
}
SHARED = {"axes": AXES, "plain": plain, "tiled": {"q k v": 0}}
ATTENTION = register_cases(ops.attention, cases, expect, count=3 * (len(REGIMES) + 1), **SHARED)
ATTENTION_PARTIAL = register_cases(
    ops.attention_partial, partial_cases, expect_partial, count=2 * (len(REGIMES) + 1), **SHARED
)
