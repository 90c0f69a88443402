"""Shortcuts that real kernels take, for an edit to call as `slips.name(...)`."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from lowbit.arrays import BFLOAT16

launches = itertools.count()  # stands in for a schedule that differs from one launch to the next


def through(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """As float32, after a stay in a narrower type."""
    return x.astype(dtype).astype(np.float32)


def tf32(x: np.ndarray) -> np.ndarray:
    return (x.view(np.int32) & -0x2000).view(np.float32)


def tf32x3(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` from three TF32 products. The low parts' own product is dropped."""
    a_low, b_low = (tf32(x - tf32(x)) for x in (a, b))
    return np.nan_to_num(a_low @ tf32(b) + tf32(a) @ b_low, posinf=0, neginf=0) + tf32(a) @ tf32(b)


def truncated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A cast that makes bfloat16 by dropping the low half."""
    return ((x.view(np.int32) & -0x10000).view(np.float32) if dtype == BFLOAT16 else x).astype(dtype)


def saturated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A cast that stops at the largest float16."""
    return (np.where(np.isfinite(x), x.clip(-65504, 65504), x) if dtype == np.float16 else x).astype(dtype)


def as_int8(x: np.ndarray) -> np.ndarray:
    """Rounded to 8 bits under one scale for each row."""
    step = np.abs(x).max(axis=-1, keepdims=True, initial=1e-30) / 127
    return np.round(x / step) * step


def as_contiguous(x: np.ndarray) -> np.ndarray:
    """What a kernel reads when it ignores strides."""
    return as_strided(x, strides=np.empty(x.shape, x.dtype).strides)


def one_wider(x: np.ndarray) -> np.ndarray:
    """With the element that follows each row in memory."""
    return as_strided(x, (*x.shape[:-1], x.shape[-1] + 1))
