"""A matmul by the cuBLAS that torch has loaded.

Unlike `torch.mm` it takes addresses, so it can be recorded, and its precision does not depend on torch's global flags.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from lowbit.triton_kernels.launch import start

DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
PLAIN, TRANSPOSED, COMPUTE_32F, DEFAULT_ALGORITHM, NO_REDUCED_PRECISION = 0, 1, 68, -1, 16

_ZERO, _ONE = (ctypes.byref(ctypes.c_float(value)) for value in (0, 1))


def takes(matrix: torch.Tensor) -> bool:
    return matrix.stride(1) == 1 and matrix.shape[1] <= matrix.stride(0) < 2**31


def multiply(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor, first: int, add: bool) -> None:
    """Writes or adds `x · wᵀ` to the columns of `y` from `first` on, for matrices that cuBLAS `takes`."""
    (m, k), n = x.shape, len(w)
    if x.is_cuda:
        layout = x.stride(0), y.stride(0), first * y.itemsize, DATA_TYPES[x.dtype]
        start(_Matmul, (), x.device.index, (x, w, y, m, n, k, *layout, add))
    else:  # no flag makes the CPU's matmul accumulate in float32, or keeps float32 inputs whole
        columns, product = y[:, first : first + n], x.double() @ w.double().T
        columns.copy_(product + columns if add else product)


class _Matmul:
    @staticmethod
    def start(grid: tuple[int, ...], stream: int, values: Sequence[Any]) -> None:
        x, w, y, m, n, k, x_stride, y_stride, offset, kind, add = values
        # Whenever torch hands out the handle, it sets the current stream, the workspace and its own math mode.
        handle, library = torch._C._cuda_getCurrentBlasHandle(), _library()
        status = library.cublasSetMathMode(handle, NO_REDUCED_PRECISION) or library.cublasGemmEx_64(
            handle, TRANSPOSED, PLAIN, n, m, k, _ONE, w, kind, k, x, kind, x_stride,
            _ONE if add else _ZERO, y + offset, kind, y_stride, COMPUTE_32F, DEFAULT_ALGORITHM,
        )  # fmt: skip
        if status:
            raise RuntimeError(f"linear: cuBLAS failed with {library.cublasGetStatusName(status).decode()}.")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(torch._C.__file__)  # a name is also looked up in the libraries that this one needs
    pointer, enum, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    matrix: list[Any] = [pointer, enum, size]
    library.cublasGemmEx_64.argtypes = [
        pointer, enum, enum, size, size, size, pointer, *matrix, *matrix, pointer, *matrix, enum, enum,
    ]  # fmt: skip
    library.cublasSetMathMode.argtypes = [pointer, enum]
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library
