"""The cases of the ops on a paged cache. What they may return is in `pages_bounds`.

Compiling takes most of a run's time, so all that a kernel is specialised on is fixed by a few regimes.
"""

from typing import Any, NamedTuple

import numpy as np

from lowbit import ops
from lowbit.arrays import BFLOAT16, cdiv
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments, register_cases
from lowbit.conformance.ops import pages_bounds as bounds
from lowbit.conformance.ops.attention import FLOAT16, FLOAT32
from lowbit.conformance.ops.attention_bounds import keys_seen
from lowbit.conformance.ops.rope_into_cache import FAR_SLOTS
from lowbit.conformance.plain import Plain
from lowbit.pages import PAGE_FORMATS, PAGE_TOKENS, page_words

FAR_PAGES = (-1, -(2**31), 2**31 - 1)
# What an unused word may hold. As floats of any type these are a NaN, an Inf or a huge number, and a huge number.
LEFTOVERS = (-1, 0x7C00, 0x7B7B)


class Pools(NamedTuple):
    key_format: str
    value_format: str
    dim: int
    v_dim: int
    dtype: np.dtype
    rotate: bool = True

    @property
    def options(self) -> Arguments:
        return {"key_format": self.key_format, "value_format": self.value_format, "rotate": self.rotate}

    @property
    def each(self) -> tuple[tuple[str, int], tuple[str, int]]:
        return (self.key_format, self.dim), (self.value_format, self.v_dim)


class Regime(NamedTuple):
    """`ranges` is "causal", "numbers" or "arrays"."""

    pools: Pools
    q_len: int
    heads: int
    kv_heads: int
    ranges: str
    soft_cap: float | None = None


MIXED = Pools("q8_0", "q4_0", 128, 128, BFLOAT16)
UNROTATED = Pools("q4_0", "q8_0", 64, 64, FLOAT16, rotate=False)
FP8 = Pools("fp8", "fp8", 192, 128, BFLOAT16)
NARROW = Pools("q4_0", "q4_0", 96, 32, FLOAT32)
WIDE = Pools("q4_0", "q8_0", 256, 512, BFLOAT16)
HALVES = Pools("bfloat16", "float16", 64, 32, FLOAT32)
POOLS = (MIXED, UNROTATED, FP8, NARROW, WIDE, HALVES)
# A kernel may take a few queries one at a time, and a chunk in another way.
REGIMES = (
    Regime(MIXED, 1, 8, 2, "causal"),
    Regime(UNROTATED, 2, 9, 1, "arrays", 2.0),
    Regime(FP8, 1, 2, 2, "arrays"),
    Regime(NARROW, 3, 3, 1, "causal", 50.0),
    Regime(WIDE, 1, 2, 1, "numbers"),
    Regime(HALVES, 1, 4, 2, "arrays"),
    Regime(MIXED, 19, 4, 2, "arrays"),
    Regime(UNROTATED, 5, 2, 1, "causal"),
)
PARTIAL_REGIMES = (REGIMES[0], REGIMES[2], REGIMES[7])
TEXTURES = ("smooth", "smooth", "peaked", "tiny", "huge", "sink", "uneven heads")


def write_cases(draw: Draw) -> Arguments:
    turn = draw.in_turn(*range(len(POOLS)))
    pools, (slot_type, far) = POOLS[turn], FAR_SLOTS[turn % len(FAR_SLOTS)]
    batch, seq, heads = draw.in_turn((2, 9, 3), (3, 8, 1), (3, 12, 1))
    spoilt, columns = draw.in_turn(True, False, False), 1 if slot_type == np.int8 else 2
    if draw.seldom(12):
        batch, seq, heads = draw.one_of((0, seq, heads), (batch, 0, heads), (batch, seq, 0), (1, 1, heads))
    table = _table(draw, batch, columns, holes=0)
    # The "broadcast" layout repeats the first row, and tokens must not then share a place.
    table[: int(batch > 1)] = draw.in_turn(-1, table.size + 1, *FAR_PAGES)
    slots = draw.random.random((batch, columns * PAGE_TOKENS)).argsort(axis=1)[:, :seq]
    slots[-1:, 1:].flat[: 1 + len(far)] = [columns * PAGE_TOKENS, *far]
    slots = slots.astype(slot_type)
    k, v = (
        draw.floats(
            (batch, seq, heads, dim),
            pools.dtype,
            scale=draw.magnitudes((batch, seq, heads, 1), pools.dtype, most=12),
            non_finite=spoilt,
        )
        for _, dim in pools.each
    )
    k[:, -2:, :, :64] /= k.dtype.type(2**15)  # in a segment of their own, these reach FP8's subnormals
    keys, values = (_pool(draw, format, table.size + 1, heads, dim, 1.0) for format, dim in pools.each)
    return {"k": k, "v": v, "keys": keys, "values": values, "table": table, "slots": slots, **pools.options}


def read_cases(draw: Draw) -> Arguments:
    pools, (batch, columns, heads) = draw.in_turn(*POOLS), draw.in_turn((2, 2, 1), (1, 1, 3), (3, 1, 2))
    (format, dim), size = draw.one_of(*pools.each), draw.in_turn(1.0, 2.0**-12, 2.0**12)
    if draw.seldom(12):
        batch, columns = draw.one_of((0, columns), (batch, 0))
    table = _table(draw, batch, columns, holes=draw.in_turn(0, 1))
    lengths = _lengths(draw, batch, columns)
    pool = _pool(draw, format, table.size + 1, heads, dim, size)
    _leave_over(draw, pool, format, table, np.arange(columns * PAGE_TOKENS) < lengths[:, None], spoil=draw.chance(0.3))
    options = {"format": format, "rotate": pools.rotate, "out_dtype": pools.dtype}
    return {"pool": pool, "table": table, "lengths": lengths, **options}


def attention_cases(
    draw: Draw, regimes: tuple[Regime, ...] = REGIMES, textures: tuple[str, ...] = TEXTURES
) -> Arguments:
    pools, q_len, heads, kv_heads, ranges, soft_cap = draw.in_turn(*regimes)
    batch, columns = draw.in_turn((2, 3), (3, 2), (2, 4), (3, 1), (2, 3))
    values = draw.in_turn(*textures)
    holes, spoil = draw.in_turn(0, 0, 1), draw.in_turn(False, False, True)
    if draw.seldom(24):
        batch, columns = draw.one_of((0, columns), (batch, 0))
    table, lengths = _table(draw, batch, columns, holes), _lengths(draw, batch, columns)
    first, last = _ranges(draw, ranges, batch, q_len, columns * PAGE_TOKENS)

    reach = 8 if pools.dtype == FLOAT16 else 40  # of q's exponent
    q_size, k_size, v_size = {
        "peaked": (8.0, 1.0, 8.0),
        "tiny": (2.0**-reach, 2.0**-8, 2.0**-10),
        "huge": (2.0**reach, 2.0**11, 2.0**11),
        "sink": (1.0, 1.0, 2.0**-8),
    }.get(values, (2.0, 1.0, 1.0))
    scale = 2 / (q_size * k_size * pools.dim**0.5) if values in ("tiny", "huge") else draw.one_of(None, 0.11)
    q = draw.floats((batch, q_len, heads, pools.dim), pools.dtype, texture="normal", scale=q_size)
    if values == "uneven heads":
        q[:, :, 0] *= q.dtype.type(2.0 ** (reach + 4))
    keys = _pool(draw, pools.key_format, table.size + 1, kv_heads, pools.dim, k_size)
    stored = _pool(draw, pools.value_format, table.size + 1, kv_heads, pools.v_dim, v_size)
    if values == "sink":  # a few keys take most of the mass and add nothing, so the result is all small terms
        keys[:] = bounds.filled_with(1, pools.key_format, pools.dim, pools.rotate)
        stored[..., bounds.slot_of_each_word(pools.value_format, stored.shape[2]) == 0] = 0
        q, scale = np.abs(q), 12 / pools.dim

    ends = bounds.ranges_within(lengths, first, last, q_len, columns * PAGE_TOKENS)
    seen = np.asarray(keys_seen(*ends, columns * PAGE_TOKENS).any(axis=1))
    for pool, (format, _) in zip((keys, stored), pools.each):
        _leave_over(draw, pool, format, table, seen, spoil and draw.chance(0.5))
    q[ends[0] > ends[1]] = np.nan  # an empty range must hide it
    q = draw.sprinkle(q, [np.nan], int(spoil))
    arrays = {"q": q, "keys": keys, "values": stored, "table": table, "lengths": lengths}
    return arrays | pools.options | {"first": first, "last": last, "scale": scale, "soft_cap": soft_cap}


def partial_cases(draw: Draw) -> Arguments:
    """A float32 result shows best what is lost of small terms."""
    return attention_cases(draw, PARTIAL_REGIMES, ("sink", "sink", draw.one_of(*TEXTURES)))


def _table(draw: Draw, batch: int, columns: int, holes: int) -> np.ndarray:
    """Shuffled pages of a pool that has one to spare."""
    pages = batch * columns + 1
    table = draw.random.permutation(pages)[:-1].reshape(batch, columns)
    return draw.sprinkle(table, [pages, *FAR_PAGES], holes).astype(np.int32)


def _lengths(draw: Draw, batch: int, columns: int) -> np.ndarray:
    capacity = columns * PAGE_TOKENS
    lengths = draw.random.integers(capacity // 2, capacity + 1, batch)
    return draw.sprinkle(lengths, [-(2**31), 0, 1, 2, 64, 65, capacity, 2**31 - 1], batch // 2).astype(np.int32)


def _ranges(draw: Draw, kind: str, batch: int, q_len: int, capacity: int) -> tuple[Any, Any]:
    if kind == "causal":
        return None, None
    if kind == "numbers":
        return draw.one_of(0, 3, 64, -(2**40)), draw.one_of(capacity - 2, 2**40, 63, 70)
    edges = (-(2**32), 2**32 + 1, -1, 31, 32, 63, 64, capacity)
    first = draw.random.integers(-5, capacity // 2 + 1, (batch, q_len))
    last = draw.random.integers(capacity // 3, capacity + 5, (batch, q_len))
    return draw.sprinkle(first, edges, first.size // 3), draw.sprinkle(last, edges, last.size // 3)


def _pool(draw: Draw, format: str, pages: int, heads: int, dim: int, size: float) -> np.ndarray:
    """Any codes, under scales of either sign that differ from block to block. The numbers are of about `size`."""
    found = PAGE_FORMATS[format]
    if found.rule is None:
        numbers = draw.floats((pages, heads, found.words(dim)), np.dtype(format), texture="normal", scale=size)
        return numbers.view(np.int16)
    codes = draw.integers((pages, heads, 2 * found.code_words(dim)), np.uint8, 0, 255)
    if found.zero is None:
        codes[codes & 0x7F == 0x7F] -= 1  # no page holds FP8's NaN
    shape, largest = (pages, heads, found.blocks(dim) * PAGE_TOKENS), found.zero or 256
    scales = draw.floats(shape, found.scale_dtype, texture="normal", scale=size / largest)
    return np.concatenate([codes.view(np.int16), scales.view(np.int16)], axis=-1)


def _leave_over(draw: Draw, pool: np.ndarray, format: str, table: np.ndarray, seen: np.ndarray, spoil: bool) -> None:
    """Fills the slots that are not `seen` as `torch.empty` might. With `spoil`, one that is seen gets a NaN."""
    sequence, slot = np.nonzero(seen)
    page, used = table[sequence, slot // PAGE_TOKENS], np.zeros((len(pool), PAGE_TOKENS), bool)
    exists = (page >= 0) & (page < len(pool))
    page, slot = page[exists], slot[exists] % PAGE_TOKENS
    used[page, slot] = True
    slot_of_word, which = bounds.slot_of_each_word(format, pool.shape[2]), draw.random.random()
    used[np.setdiff1d(np.arange(len(pool)), table)[:1], ::2] = True  # the spare page holds some ordinary numbers too
    pool[:] = np.where(used[:, None, slot_of_word], pool, draw.one_of(*LEFTOVERS))
    if spoil and len(page):
        chosen = int(which * len(page))
        pool[page[chosen], 0, np.flatnonzero(slot_of_word == slot[chosen])[-1]] = -1


def plain_attention(given: Plain) -> Arguments:
    """One step of decoding."""
    length, heads, dim = given.size(100, 2048), given.size(2, 8), given.size(64, 128)
    table = np.arange(given.rows * cdiv(length, PAGE_TOKENS), dtype=np.int32).reshape(given.rows, -1)
    keys, values = (_pool(given.draw, format, table.size, heads, dim, 1.0) for format in ("q8_0", "q4_0"))
    arrays = {"q": given.normal(given.rows, 1, 4 * heads, dim), "keys": keys, "values": values, "table": table}
    options = {"key_format": "q8_0", "value_format": "q4_0", "rotate": True, "last": None, "scale": None}
    options |= {"first": 30, "soft_cap": 50.0} if given.options else {"first": None, "soft_cap": None}
    return arrays | {"lengths": np.full(given.rows, length, np.int32)} | options


def plain_read(given: Plain) -> Arguments:
    call = plain_attention(given)
    options = {"format": "q8_0", "rotate": given.options, "out_dtype": given.dtype}
    return {"pool": call["keys"], "table": call["table"], "lengths": call["lengths"], **options}


def plain_write(given: Plain) -> Arguments:
    """A page of tokens for each sequence."""
    heads, dim = given.size(1, 8), given.size(64, 128)
    k, v = (given.normal(given.rows, PAGE_TOKENS, heads, dim) for _ in "kv")
    keys, values = (np.zeros((given.rows, heads, page_words(format, dim)), np.int16) for format in ("q8_0", "q4_0"))
    table, slots = np.arange(given.rows, dtype=np.int32)[:, None], np.arange(PAGE_TOKENS, dtype=np.int32)[None]
    options = {"key_format": "q8_0", "value_format": "q4_0", "rotate": given.options}
    return {"k": k, "v": v, "keys": keys, "values": values, "table": table, "slots": slots, **options}


POOL_AXES = dict.fromkeys(("keys", "values"), "pages kv_heads words")
TABLE_AXES = {"table": "batch columns", "lengths": "batch"}
ATTENTION = {
    "axes": POOL_AXES | TABLE_AXES | {"q": "batch q_len heads dim", "first": "batch q_len", "last": "batch q_len"},
    "plain": plain_attention,
}
WRITE_AXES = {"k": "batch seq kv_heads dim", "v": "batch seq kv_heads v_dim", "slots": "batch seq"}
register_cases(
    ops.write_pages, write_cases, bounds.expect_written, count=len(POOLS), plain=plain_write,
    axes=WRITE_AXES | POOL_AXES | {"table": "batch columns"}, observe=bounds.observe_pools,
)  # fmt: skip
register_cases(
    ops.read_pages, read_cases, bounds.expect_read, count=len(POOLS), plain=plain_read,
    axes=TABLE_AXES | {"pool": "pages kv_heads words"}, tiled={"table lengths": 0},
)  # fmt: skip
register_cases(
    ops.paged_attention, attention_cases, bounds.expect_attention, count=len(REGIMES), **ATTENTION,
    tiled={"q table lengths": 0},
)  # fmt: skip
register_cases(
    ops.paged_attention_partial, partial_cases, bounds.expect_paged_partial, count=len(PARTIAL_REGIMES), **ATTENTION
)
