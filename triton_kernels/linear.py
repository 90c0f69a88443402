"""A linear layer over packed weights."""

import torch

from lowbit import ops
from lowbit.tensor import QuantizedTensor
from lowbit.torch_matrices import as_matrix, copy_back
from lowbit.triton_kernels.formats.staging import can_stage
from lowbit.triton_kernels.matmul import cuda_cores, few_rows, slabs, tensor_cores
from lowbit.triton_kernels.matmul.operands import SMALLEST_LAYER, output

MOST_TILED_ROWS, MOST_FLOAT32_ROWS = 128, 64


@ops.linear.implement("triton")
def linear(out: torch.Tensor, x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None) -> None:
    y = as_matrix(out)
    _multiply(as_matrix(x), w, bias, y)
    copy_back(out, y)


def _multiply(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    (m, n), k, is_float32 = y.shape, w.shape[1], x.dtype == torch.float32
    if m == 0 or n == 0:
        return
    # On some shapes cuBLAS rounds the product to 16 bits before it adds a bias, which is one rounding too many.
    bias_fits = bias is None or is_float32
    if k and not is_float32 and few_rows.suits(w, m):
        few_rows.multiply(x, w, output(y, bias))
    elif m == 1 or k == 0:
        cuda_cores.multiply(x, w, output(y, bias), 1)
    elif m > (MOST_FLOAT32_ROWS if is_float32 else _most_16_bit_rows(w)) and bias_fits:
        slabs.multiply(x, w, bias, y)
    elif is_float32:
        cuda_cores.multiply(x, w, output(y, bias), cuda_cores.MOST_TOKENS)
    else:
        tensor_cores.multiply(x, w, output(y, bias), tensor_cores.linear_tokens(w, m))


def _most_16_bit_rows(w: QuantizedTensor) -> int:
    """Past these it is quicker to decode the weights once than again for each tile of rows."""
    weights = w.shape[0] * w.shape[1]
    if not can_stage(w) or w.format == "int8" or SMALLEST_LAYER <= weights < 2**23:
        return MOST_TILED_ROWS
    return 512 if w.format in ("q4_k", "q5_k") and weights >= 2**24 else 256
