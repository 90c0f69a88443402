"""DeepSeek's rotary embedding."""

from lowbit.arrays import FLOATS
from lowbit.ops.checks import check_array, check_broadcasts, check_float_dtype
from lowbit.ops.definition import Array, DType, Spec, op

POSITIONS = ("int32", "int64", "uint32")


@op
def tail_rope(
    x: Array, positions: Array, frequencies: Array, *, inverse: bool = False, out_dtype: DType | None = None
) -> Spec:
    """Rotate adjacent channels at the end of each head of `x [batch, seq, heads, dim]`. Non-finite inputs give 0."""
    return check_rope("tail_rope", x, positions, frequencies, out_dtype)


def check_rope(op: str, x: Array, positions: Array, frequencies: Array, out_dtype: DType | None) -> Spec:
    check_array(op, "x", x, FLOATS, "batch seq heads dim")
    check_array(op, "positions", positions, POSITIONS)
    batch, seq, _, dim = x.shape
    check_broadcasts(op, "positions", positions, (batch, seq), "batch, seq")
    check_array(op, "frequencies", frequencies, ("float32",), "pairs")
    if 2 * frequencies.shape[0] > dim:
        raise ValueError(
            f"{op}: {frequencies.shape[0]} frequencies rotate {2 * frequencies.shape[0]} channels, "
            f"but a head of x has {dim} (shape {list(x.shape)})."
        )
    if out_dtype is not None:
        check_float_dtype(op, out_dtype)
    return Spec(tuple(x.shape), x.dtype if out_dtype is None else out_dtype)
