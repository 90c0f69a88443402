"""Random packed weights of a model's size, made on the GPU."""

import math

import torch

from lowbit import code_tables
from lowbit.arrays import cdiv, to_torch
from lowbit.bench.timing import copies_for
from lowbit.formats import FORMATS, BlockFormat
from lowbit.tensor import QuantizedTensor


def random_weights(name: str, shape: tuple[int, ...], device: str = "cuda") -> QuantizedTensor:
    """Random codes under scales of a realistic size. bitsandbytes' formats are nested, in blocks of 64, as in QLoRA."""
    format, count = FORMATS[name], math.prod(shape)

    def random_bytes(*size: int, low: int = 0, high: int = 256) -> torch.Tensor:
        return torch.randint(low, high, size, dtype=torch.uint8, device=device)

    def scales(size: int, about: float) -> torch.Tensor:
        return (0.5 + torch.rand(size, device=device)) * about

    if isinstance(format, BlockFormat):
        blocks = random_bytes(count // format.block_size, format.block_bytes)
        for field in [field for field in ("d", "m") if field in (format.layout.names or ())]:
            start = format.offset(field)
            blocks[:, start : start + 2] = scales(len(blocks), 1e-4).half()[:, None].view(torch.uint8)
        if name == "mxfp4":
            blocks[:, 0] = random_bytes(len(blocks), low=118, high=121)
        return QuantizedTensor.from_ggml(blocks, name, shape)
    return QuantizedTensor.from_codes(
        random_bytes(cdiv(count * format.bits, 8)),
        name,
        shape,
        absmax=random_bytes(cdiv(count, 64)),
        block_size=64,
        nested_absmax=scales(cdiv(count, 64 * 256), 0.01),
        nested_code=to_torch(code_tables.DYNAMIC_MAP).to(device),
        nested_block_size=256,
        offset=scales(1, 0.05),
    )


def cold_copies(w: QuantizedTensor) -> list[QuantizedTensor]:
    return [w.map(torch.clone) for _ in range(copies_for(w.nbytes))]
