import re

import pytest
import torch

pytest.importorskip("triton")

from lowbit.triton_kernels import quantize
from lowbit.triton_kernels.launch import A100, H100, compile_only


@pytest.mark.parametrize("card", [A100, H100], ids=["A100", "H100"])
@pytest.mark.parametrize(("format", "nested"), [("q4_0", False), ("q8_0", False), ("nf4", True)])
def test_compiled_kernels_neither_fuse_nor_approximate(card, format, nested):
    """The interpreter cannot show either, and each would change a few codes."""
    with compile_only(card) as kernels:
        quantize(torch.ones(64, 256), format, nested=nested)
    instructions = {name for kernel in kernels for name in re.findall(r"\b(?:fma|div|rcp)\.[\w.]+", kernel.asm["ptx"])}
    assert instructions - {"div.rn.f64"} == {"div.rn.f32"}
