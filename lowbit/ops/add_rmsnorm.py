"""A residual connection, and the norm that follows it."""

from lowbit.arrays import FLOATS, describe
from lowbit.ops.checks import check_alike, check_array, check_number, check_vector
from lowbit.ops.definition import Array, Spec, op

MAX_WIDTH = 2**16  # a kernel holds a row in registers


@op
def add_rmsnorm(
    x: Array, update: Array | None, weight: Array, *, eps: float = 1e-6, weight_offset: float = 0.0
) -> tuple[Spec, Spec]:
    """`total = x + update`, and `total / sqrt(mean(total²) + eps) · (weight_offset + weight)` over the last axis.

    Both have the dtype of `x`, and the norm is of the rounded `total`. Without `update`, `total` is a copy of `x`.
    """
    check_array("add_rmsnorm", "x", x, FLOATS)
    if not x.shape or x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"add_rmsnorm: x is {describe(x)}, but needs a last axis of at most {MAX_WIDTH} channels.")
    if update is not None:
        check_alike("add_rmsnorm", "update", update, "x", x)
    check_vector("add_rmsnorm", "weight", weight, FLOATS, x.shape[-1], "one value for each channel of x")
    check_number("add_rmsnorm", "eps", eps, least=0)
    check_number("add_rmsnorm", "weight_offset", weight_offset)
    return Spec(tuple(x.shape), x.dtype), Spec(tuple(x.shape), x.dtype)
