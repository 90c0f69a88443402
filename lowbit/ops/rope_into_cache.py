"""All that lies between the Q, K and V projections and attention."""

from lowbit.arrays import FLOATS, describe, dtype_name
from lowbit.ops.checks import INTEGERS, check_alike, check_array, check_broadcasts, check_number, check_vector
from lowbit.ops.definition import Array, Spec, op
from lowbit.ops.tail_rope import check_rope


@op(mutates=("keys", "values"))
def rope_into_cache(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    slots: Array,
    positions: Array,
    frequencies: Array,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
) -> Spec:
    """`rmsnorm_rope` of `q` and of `k`, with the new `k` and `v` written into a cache. Gives `(q, keys, values)`.

    `q` is `[batch, seq, heads, dim]`, `k` and `v` are `[batch, seq, kv_heads, dim]`, and `keys` and `values` are
    `[batch, capacity, kv_heads, dim]`, all of one dtype. `slots` broadcasts to `[batch, seq]`, and says where in its
    sequence's cache each token goes. A slot out of range writes nothing, and those of a sequence must otherwise differ.
    """
    name = "rope_into_cache"
    check_array(name, "q", q, FLOATS, "batch seq heads dim")
    result = check_rope(name, q, positions, frequencies, None)
    batch, seq, _, dim = q.shape
    check_array(name, "k", k, (dtype_name(q.dtype),), "batch seq kv_heads dim")
    if (*k.shape[:2], k.shape[3]) != (batch, seq, dim):
        raise ValueError(f"{name}: k is {describe(k)}, but its batch, seq and dim must be those of q, {describe(q)}.")
    check_alike(name, "v", v, "k", k)
    check_array(name, "keys", keys, (dtype_name(q.dtype),), "batch capacity kv_heads dim")
    if (keys.shape[0], *keys.shape[2:]) != (batch, *k.shape[2:]):
        raise ValueError(f"{name}: keys is {describe(keys)}, but may differ from k, {describe(k)}, only in length.")
    check_alike(name, "values", values, "keys", keys)
    check_array(name, "slots", slots, INTEGERS)
    check_broadcasts(name, "slots", slots, (batch, seq), "batch, seq")
    for weight_name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            check_vector(name, weight_name, weight, FLOATS, dim, "one value for each channel of a head")
    check_number(name, "eps", eps, least=0)
    check_number(name, "weight_offset", weight_offset)
    check_number(name, "scale", scale)
    return result
