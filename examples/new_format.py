"""Declares `cb3`: 3-bit codes into a table of 8, with one FP8 scale for 32 weights, in 3.25 bits a weight.

python examples/new_format.py
lowbit conform --plugin examples/new_format.py --format cb3
lowbit bench --plugin examples/new_format.py --suite linear --format cb3
"""

import ml_dtypes
import numpy as np

import lowbit
from lowbit.formats import Bits, BlockFormat, Float, Table

# Lloyd and Max's levels for a normal distribution. The 16 keeps a model's scales above FP8's subnormals.
LEVELS = np.float32([-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152]) / 16


def decode_by_hand(w: lowbit.QuantizedTensor) -> np.ndarray:
    """Optional. Every backend follows the declaration, so only a decoder apart from it can show that it is wrong."""
    blocks = w.arrays["data"].reshape(-1, 13)
    codes = np.unpackbits(blocks[:, 1:], axis=1, bitorder="little").reshape(-1, 32, 3) @ [1, 2, 4]
    return (blocks[:, :1].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * LEVELS[codes]).reshape(w.shape)


lowbit.register_format(
    BlockFormat(
        "cb3",
        block_size=32,
        fields={"scale": 1, "codes": 12},  # bytes
        values=Table(LEVELS, Bits("codes", 3)),
        scale=Float("scale", dtype="float8_e4m3fn"),
        oracle=decode_by_hand,
    )
)

if __name__ == "__main__":
    import torch

    from lowbit import ref, triton_kernels
    from lowbit.analysis import bits_per_weight, relative_error

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    matrix, x = 0.02 * torch.randn(64, 512), torch.randn(1, 512)
    w = ref.quantize(matrix, "cb3")
    print(f"{bits_per_weight(w):.2f} bits a weight, with an error of {relative_error(ref.dequantize(w), matrix):.1%}.")
    y = triton_kernels.linear(x.to(device), w.to(device))
    print(f"Triton's linear is within {relative_error(y, ref.linear(x, w)):.0e} of the reference's.")
