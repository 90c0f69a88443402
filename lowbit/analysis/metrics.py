"""How far an array is from another, and what it costs. The arithmetic is float64, on the host."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from lowbit.arrays import FLOATS, AnyArray, dtype_name, to_numpy
from lowbit.tensor import QuantizedTensor


def relative_error(actual: AnyArray, exact: AnyArray, axis: int | tuple[int, ...] | None = None) -> Any:
    """`‖actual − exact‖ / ‖exact‖` over `axis`, or over everything. It is 0 where both are all zeros."""
    actual, exact = _widen_pair("relative_error", actual, exact)
    with np.errstate(all="ignore"):
        error, size = (np.linalg.vector_norm(x, axis=axis) for x in (actual - exact, exact))
        return error / np.where(error == 0, 1, size)


def ulp_distance(actual: AnyArray, exact: AnyArray) -> np.ndarray:
    """Each element's error in steps of the dtype of `actual`, at the size of `exact`. Correct rounding gives ≤ 0.5.

    A NaN or an Inf is at 0 from its like, and infinitely far from anything else.
    """
    dtype = to_numpy(actual).dtype
    actual, exact = _widen_pair("ulp_distance", actual, exact)
    with np.errstate(all="ignore"):
        distance = np.abs(actual - exact) / _step(exact, _limits("ulp_distance: the dtype of actual", dtype))
    same = (actual == exact) | np.isnan(actual) & np.isnan(exact)
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))


def round_to(x: AnyArray, dtype: Any) -> np.ndarray:
    """The nearest values of a float dtype, as float64, for modelling a rounding. Overflow gives ±Inf."""
    limits, x = _limits("round_to: dtype", dtype), to_numpy(x).astype(np.float64)
    # A cast to bfloat16 may go through float32, and so round twice.
    step = _step(x, limits)
    rounded = np.round(x / step) * step
    return np.where(np.abs(rounded) > float(limits.max), np.copysign(np.inf, x), rounded)


def bits_per_weight(w: QuantizedTensor) -> float:
    """The packed size for each weight, with the scales and the code table."""
    if not math.prod(w.shape):
        raise ValueError(f"bits_per_weight: w has shape {list(w.shape)}, so it has no weights.")
    return 8 * w.nbytes / math.prod(w.shape)


def _widen_pair(context: str, actual: AnyArray, exact: AnyArray) -> tuple[np.ndarray, np.ndarray]:
    for name, value in (("actual", actual), ("exact", exact)):
        if isinstance(value, QuantizedTensor):
            raise TypeError(f"{context}: {name} is {value}, but must be an array. Use dequantize.")
    actual, exact = to_numpy(actual), to_numpy(exact)
    if actual.shape != exact.shape:
        raise ValueError(f"{context}: actual has shape {list(actual.shape)}, but exact has {list(exact.shape)}.")
    return actual.astype(np.float64), exact.astype(np.float64)


def _limits(context: str, dtype: Any) -> Any:
    if (name := dtype_name(dtype)) not in FLOATS:
        raise TypeError(f"{context} is {name}, but must be one of {', '.join(FLOATS)}.")
    return ml_dtypes.finfo(name)


def _step(x: np.ndarray, limits: Any) -> np.ndarray:
    """The gap between the dtype's values in the binade of `x`."""
    _, exponent = np.frexp(np.maximum(np.abs(x), float(limits.tiny)))
    return np.ldexp(float(limits.eps), exponent - 1)
