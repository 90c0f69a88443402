"""Several linear layers that read the same input, such as Q, K and V."""

from collections.abc import Sequence

from lowbit.arrays import FLOATS, describe
from lowbit.ops.checks import check_array, check_features, check_vector, check_weights
from lowbit.ops.definition import Array, Spec, op
from lowbit.tensor import QuantizedTensor


@op
def joint_linear(x: Array, weights: Sequence[QuantizedTensor], biases: Sequence[Array] | None = None) -> Spec:
    """`linear` with each of `weights`, side by side along the last axis. Their formats may differ."""
    check_array("joint_linear", "x", x, FLOATS)
    if not isinstance(weights, list | tuple):
        raise TypeError(f"joint_linear: weights is {describe(weights)}, but must be a list of QuantizedTensors.")
    if not weights:
        raise ValueError("joint_linear: weights is empty, but must hold at least one QuantizedTensor.")
    if biases is not None and (not isinstance(biases, list | tuple) or len(biases) != len(weights)):
        raise TypeError(
            f"joint_linear: biases must be None, or a list with one for each of the {len(weights)} weights."
        )
    for index, w in enumerate(weights):
        op_name = f"joint_linear, at weights[{index}]"
        check_weights(op_name, w, "out_features in_features")
        check_features(op_name, x, w, "[out_features, in_features]")
        if biases is not None:
            check_vector(op_name, "bias", biases[index], FLOATS, w.shape[0], "one value for each row of w")
    return Spec((*x.shape[:-1], sum([w.shape[0] for w in weights])), x.dtype)
