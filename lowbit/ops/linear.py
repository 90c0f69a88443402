"""A linear layer over packed weights."""

from lowbit.arrays import FLOATS
from lowbit.ops.checks import check_array, check_features, check_vector, check_weights
from lowbit.ops.definition import Array, Spec, op
from lowbit.tensor import QuantizedTensor


@op
def linear(x: Array, w: QuantizedTensor, bias: Array | None = None, *, out: Array | None = None) -> Spec:
    """`x · dequantize(w)ᵀ + bias` in the dtype of `x`, for `x` of shape `[..., k]` and `w` of shape `[n, k]`."""
    check_array("linear", "x", x, FLOATS)
    check_weights("linear", w, "out_features in_features")
    check_features("linear", x, w, "[out_features, in_features]")
    if bias is not None:
        check_vector("linear", "bias", bias, FLOATS, w.shape[0], "one value for each row of w")
    return Spec((*x.shape[:-1], w.shape[0]), x.dtype)
