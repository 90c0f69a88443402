"""What NumPy, JAX and torch arrays have in common, without importing JAX or torch."""

import functools
import warnings
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    import torch

AnyArray: TypeAlias = Any  # a NumPy or JAX array, or a torch tensor

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ("float32", "float16", "bfloat16")


def dtype_name(dtype: Any) -> str:
    """`"bfloat16"` for `torch.bfloat16`, `jnp.bfloat16`, a NumPy dtype or that string. Anything else gives its repr."""
    return _dtype_name(dtype)  # the cache's own signature would refuse NumPy's and JAX's dtype unions


@functools.cache
def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return repr(dtype) if dtype is None else np.dtype(dtype).name
    except TypeError:
        return repr(dtype)


def cdiv(count: int, size: int) -> int:
    """How many pieces of `size` it takes to hold `count`."""
    return -(-count // size)


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_torch(value: object) -> bool:
    return hasattr(value, "data_ptr")


def describe(array: AnyArray) -> str:
    """As in `float32[2, 4096]`."""
    return f"{dtype_name(array.dtype)}{list(array.shape)}"


def to_torch(array: AnyArray) -> "torch.Tensor":
    """A tensor over the same memory where that is possible. A read-only source must not be written through it."""
    import torch

    if is_torch(array):
        return array
    array = np.asarray(array)
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def to_numpy(array: AnyArray) -> np.ndarray:
    """The same values on the host, bfloat16 included."""
    if not is_torch(array):
        return np.asarray(array)
    import torch

    tensor = array.detach().cpu()
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
