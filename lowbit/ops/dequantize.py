"""Packed weights as floats."""

from lowbit.ops.checks import INTEGERS, check_array, check_float_dtype, check_weights
from lowbit.ops.definition import Array, DType, Spec, op
from lowbit.tensor import QuantizedTensor


@op
def dequantize(w: QuantizedTensor, out_dtype: DType = "float32", *, rows: Array | None = None) -> Spec:
    """Decode `w`, or only the given rows of a matrix. A row out of range gives zeros."""
    check_float_dtype("dequantize", out_dtype)
    if rows is None:
        check_weights("dequantize", w)
        return Spec(w.shape, out_dtype)
    check_weights("dequantize", w, "n k")
    check_array("dequantize", "rows", rows, INTEGERS)
    return Spec((*rows.shape, w.shape[1]), out_dtype)
