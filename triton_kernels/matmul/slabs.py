"""Many rows of x: decode the weights a slab at a time, and hand each slab to the vendor's matmul."""

import contextlib
import math
import threading
from collections.abc import Iterator

import torch

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.dequantize import LARGEST_TILE, decode_into

SLAB_WEIGHTS = 2**27

_FLAGS_LOCK = threading.Lock()


def multiply(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    n, k = w.shape
    unit = math.lcm(128, LARGEST_TILE // math.gcd(k, LARGEST_TILE))  # slabs start on a tile of both kernels
    rows = cdiv(cdiv(n, cdiv(n * k, SLAB_WEIGHTS)), unit) * unit
    buffer = x.new_empty(min(rows, n), k)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False), _float32_accumulation():
        for first in range(0, n, rows):
            slab, columns = buffer[: n - first], slice(first, first + rows)
            decode_into(slab, w, first * k)
            _matmul(x, slab, None if bias is None else bias[columns], y[:, columns])


def _matmul(x: torch.Tensor, slab: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor) -> None:
    if not x.is_cuda:  # no flag makes the CPU's matmul accumulate in float32, or keeps float32 inputs whole
        y.copy_(torch.nn.functional.linear(x.double(), slab.double(), None if bias is None else bias.double()))
    elif bias is None:
        torch.mm(x, slab.T, out=y)
    else:
        torch.addmm(bias.to(x.dtype), x, slab.T, out=y)


@contextlib.contextmanager
def _float32_accumulation() -> Iterator[None]:
    """cuBLAS takes its precision from torch's global flags, so they are set for the call and then put back."""
    flags = torch.backends.cuda.matmul
    wanted = {
        "fp32_precision": "ieee",
        "allow_fp16_accumulation": False,
        "allow_fp16_reduced_precision_reduction": False,
        "allow_bf16_reduced_precision_reduction": False,
    }
    with _FLAGS_LOCK:
        before = {name: getattr(flags, name) for name in wanted}
        changed = [name for name in wanted if before[name] != wanted[name]]
        try:
            for name in changed:
                setattr(flags, name, wanted[name])
            yield
        finally:
            for name in changed:
                setattr(flags, name, before[name])
