"""Kernels that only move bytes or only multiply, and so show what the card allows."""

import torch
import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.bench.results import Limits
from lowbit.bench.timing import copies_for, device_us
from lowbit.triton_kernels.launch import launch

DEVICE = "cuda"
LONG_READ_BYTES, LARGE_MATRIX_SIZE = 2**30, 8192


def measure_limits() -> Limits:
    """From a long read, and from cuBLAS on large square matrices of bfloat16."""
    a, b = torch.randn(2, LARGE_MATRIX_SIZE, LARGE_MATRIX_SIZE, dtype=torch.bfloat16, device=DEVICE)
    matmul_us = device_us(lambda x: torch.nn.functional.linear(x, b), [a], 4)
    return Limits(LONG_READ_BYTES / read_us(LONG_READ_BYTES), 2 * LARGE_MATRIX_SIZE**3 / matmul_us)


def read_us(nbytes: int) -> float:
    """The time to read that many bytes."""
    words = cdiv(nbytes, 16) * 4
    buffers = [torch.randn(words, device=DEVICE) for _ in range(copies_for(nbytes))]
    sums = torch.empty(cdiv(words, 4096), device=DEVICE)

    def time(block: int, warps: int) -> float:
        def read(source: torch.Tensor) -> None:
            launch(_read, (cdiv(words, block),), source.device, source, sums, words, BLOCK=block, num_warps=warps)

        return device_us(read, buffers)

    return min(time(4096, 4), time(8192, 8))


def copy_us(nbytes: int) -> float:
    """The time to read half of that many bytes and write the other half."""
    pairs = [torch.randn(2, nbytes // 8, device=DEVICE) for _ in range(copies_for(nbytes))]
    return device_us(lambda pair: torch.neg(pair[0], out=pair[1]), pairs, 8)


@triton.jit
def _read(source: tl.tensor, sums: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + index, index < words, 0)))
