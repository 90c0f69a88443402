"""`rope_into_cache`. Queries and keys have the bound of `rmsnorm_rope`. Values, and slots not written, are exact."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.ops.rope import expect_rmsnorm_rope, plain_rmsnorm_rope, rmsnorm_rope_cases
from lowbit.conformance.oracle import widen
from lowbit.conformance.plain import Plain

# Integer types, and slots that are out of range but might not be once narrowed or made unsigned.
FAR_SLOTS = (
    (np.int32, (-1, -(2**31), 2**31 - 1)),
    (np.int64, (-1, 2**32, 1 - 2**32)),
    (np.uint32, (2**31, 2**32 - 1)),
    (np.int8, (-1, -128)),
    (np.uint16, (2**16 - 1,)),
)


def cases(draw: Draw) -> Arguments:
    shared = rmsnorm_rope_cases(draw)
    q, q_weight, _ = shared.pop("x"), shared.pop("weight"), shared.pop("out_dtype")
    batch, seq, heads, dim = q.shape
    kv_heads, capacity = draw.in_turn(1, 2, 3, min(heads, 4)), seq + draw.in_turn(0, 1, 5)
    if draw.in_turn(True, *[False] * 17):
        kv_heads, capacity = draw.one_of((0, capacity), (kv_heads, 0))
    spoilt, k_norm = draw.in_turn(True, False), draw.in_turn(True, True, False)
    k, v, keys, values = (
        draw.floats((batch, length, kv_heads, dim), q.dtype, non_finite=spoilt)
        for length in (seq, seq, capacity, capacity)
    )
    arrays = {"q": q, "k": k, "v": v, "keys": keys, "values": values, "slots": _slots(draw, batch, seq, capacity)}
    return arrays | shared | {"q_weight": q_weight, "k_weight": draw.floats([dim]) if k_norm else None}


def _slots(draw: Draw, batch: int, seq: int, capacity: int) -> np.ndarray:
    """Distinct within a sequence, but for those out of range."""
    (dtype, far), rows = draw.in_turn(*FAR_SLOTS), draw.in_turn(batch, batch, 1)
    slots = draw.random.random((rows, max(seq, capacity))).argsort(axis=1)[:, :seq]
    slots = draw.sprinkle(slots, [capacity, *far], (slots.size + draw.one_of(0, 1, 2)) // 3).astype(dtype)
    # The "broadcast" layout makes the first axis constant, so that axis is never a sequence's tokens.
    return slots.reshape(draw.one_of((), (1,))) if slots.size == 1 else slots


def expect(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    q_weight: np.ndarray | None = None,
    k_weight: np.ndarray | None = None,
    **shared: Any,
) -> list[tuple[Expected, Expected, Expected]]:
    [(new_q,)], [(new_k,)] = expect_rmsnorm_rope(q, q_weight, **shared), expect_rmsnorm_rope(k, k_weight, **shared)
    slots = np.broadcast_to(slots, q.shape[:2]).astype(np.int64)
    sequence, token = np.nonzero((slots >= 0) & (slots < keys.shape[1]))

    def written(old: Any, new: Any) -> np.ndarray:
        cache = np.full(keys.shape, old)
        cache[sequence, slots[sequence, token]] = np.broadcast_to(new, k.shape)[sequence, token]
        return cache

    masks = written(False, new_k.non_finite), written(False, new_k.unspecified)
    return [
        (
            replace(new_q, name="q"),
            Expected(written(widen(keys), new_k.value), q.dtype, written(0.0, new_k.bound), *masks, name="keys"),
            Expected(written(widen(values), widen(v)), q.dtype, name="values"),
        )
    ]


def plain(given: Plain) -> Arguments:
    """The cache holds only the new tokens, so that a benchmark's floor counts the right bytes."""
    shared = plain_rmsnorm_rope(given)
    q, q_weight = shared.pop("x"), shared.pop("weight")
    batch, seq, _, dim = q.shape
    arrays = {name: given.normal(batch, seq, given.size(1, 8), dim) for name in ("k", "v", "keys", "values")}
    slots = np.tile(np.arange(seq, dtype=np.int32)[::-1], (batch, 1))
    return {"q": q, **arrays, "slots": slots, **shared, "q_weight": q_weight, "k_weight": given.normal(dim)}


AXES = {
    "q": "batch seq heads dim",
    **dict.fromkeys(("k", "v"), "batch seq kv_heads dim"),
    **dict.fromkeys(("keys", "values"), "batch capacity kv_heads dim"),
    **dict.fromkeys(("slots", "positions"), "batch seq"),
    **dict.fromkeys(("q_weight", "k_weight"), "dim"),
    "frequencies": "pairs",
}
TILED = {"q k v keys values slots positions": 0}
register_cases(ops.rope_into_cache, cases, expect, count=18, axes=AXES, plain=plain, tiled=TILED)
