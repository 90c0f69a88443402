"""MLX's quantised Metal matmuls, in the emulator. MLX_SOURCE names the `mlx` folder of the wheel mlx-metal.

With STRICT=1 the emulator also stops at races and misaligned loads.
"""

import os
from pathlib import Path

import torch
from metal_adapter import linear_through

from lowbit import QuantizedTensor
from lowbit.bench.metal_mlx import Mlx
from lowbit.conformance import Unsupported

DEVICE = "cpu"

_linear = linear_through(Mlx(Path(os.environ["MLX_SOURCE"]), strict=os.environ.get("STRICT") == "1"))


def linear(x: torch.Tensor, w: QuantizedTensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if x.dtype == torch.bfloat16 and w.format != "mxfp4":
        raise Unsupported("affine scales have the type of x, and bfloat16 cannot hold float16 ones")
    if x.dtype != torch.float32 and bias is not None:
        raise Unsupported("a bias, which would be added after the result is rounded")
    return _linear(x, w, bias)
