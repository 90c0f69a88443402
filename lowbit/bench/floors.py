"""Kernels that only move the bytes, and so show what the memory allows."""

import torch
import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.bench.timing import copies_for, device_us
from lowbit.triton_kernels.launch import launch


def read_us(nbytes: int) -> float:
    """The time to read that many bytes."""
    words = cdiv(nbytes, 16) * 4
    buffers = [torch.randint(1 << 30, [words], dtype=torch.int32, device="cuda") for _ in range(copies_for(nbytes))]
    sums = torch.empty(cdiv(words, 4096), dtype=torch.int32, device="cuda")

    def time(block: int, warps: int) -> float:
        def read(source: torch.Tensor) -> None:
            launch(_read, (cdiv(words, block),), source.device, source, sums, words, BLOCK=block, num_warps=warps)

        return device_us(read, buffers)

    return min(time(4096, 4), time(8192, 8))


def copy_us(nbytes: int) -> float:
    """The time to read half of that many bytes and write the other half."""
    pairs = [torch.randn(2, nbytes // 8, device="cuda") for _ in range(copies_for(nbytes))]
    return device_us(lambda pair: torch.neg(pair[0], out=pair[1]), pairs, 8)


@triton.jit
def _read(source: tl.tensor, sums: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + index, index < words, 0)))
