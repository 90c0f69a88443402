"""Gemma's preparation of queries and keys: a norm over each head, a scale, and a rotation of split halves."""

from lowbit.arrays import FLOATS
from lowbit.ops.checks import check_number, check_vector
from lowbit.ops.definition import Array, DType, Spec, op
from lowbit.ops.tail_rope import check_rope


@op
def rmsnorm_rope(
    x: Array,
    weight: Array | None,
    positions: Array,
    frequencies: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    out_dtype: DType | None = None,
) -> Spec:
    """Normalise each head of `x [batch, seq, heads, dim]` unless `weight` is None, scale it, and rotate it."""
    result = check_rope("rmsnorm_rope", x, positions, frequencies, out_dtype)
    if weight is not None:
        check_vector("rmsnorm_rope", "weight", weight, FLOATS, x.shape[3], "one value for each channel of a head")
    check_number("rmsnorm_rope", "eps", eps, least=0)
    check_number("rmsnorm_rope", "weight_offset", weight_offset)
    check_number("rmsnorm_rope", "scale", scale)
    return result
