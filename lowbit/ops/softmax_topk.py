"""Mixture-of-experts routing."""

from lowbit.arrays import FLOATS, describe
from lowbit.ops.checks import check_array, is_integer
from lowbit.ops.definition import Array, Spec, op

MAX_EXPERTS = 1024


@op
def softmax_topk(logits: Array, k: int, *, ties: str = "last", renormalize: bool = True) -> tuple[Spec, Spec]:
    """The float32 weights and int32 indices of each row's `k` best experts, best first."""
    _check("softmax_topk", logits, k, ties)
    shape = (*logits.shape[:-1], int(k))
    return Spec(shape, "float32"), Spec(shape, "int32")


@op(in_place="logits")
def softmax_topk_dense(
    logits: Array, k: int, *, ties: str = "last", renormalize: bool = True, out: Array | None = None
) -> Spec:
    """The weights of `softmax_topk` scattered into zeros, in the shape and dtype of `logits`, which `out` may be."""
    _check("softmax_topk_dense", logits, k, ties)
    return Spec(tuple(logits.shape), logits.dtype)


def _check(op: str, logits: Array, k: int, ties: str) -> None:
    check_array(op, "logits", logits, FLOATS)
    if not logits.shape or not 1 <= logits.shape[-1] <= MAX_EXPERTS:
        raise ValueError(f"{op}: logits is {describe(logits)}, but its last axis must be 1 to {MAX_EXPERTS} experts.")
    if not is_integer(k):
        raise TypeError(f"{op}: k is {k!r}, but must be an integer.")
    if not 1 <= k <= logits.shape[-1]:
        raise ValueError(f"{op}: k is {k}, but must be from 1 to the number of experts, {logits.shape[-1]}.")
    if not isinstance(ties, str) or ties not in ("first", "last"):
        raise ValueError(f"{op}: ties is {ties!r}, but must be 'first' or 'last'.")
