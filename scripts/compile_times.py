"""The CPU seconds that a first call spends on compiling for an H100, with an empty cache. It needs no GPU.

Run it as `python scripts/compile_times.py`.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lowbit import triton_kernels as tk
from lowbit.bench.compile_ahead import empty_on_cpu
from lowbit.bench.weights import random_weights
from lowbit.triton_kernels.launch import H100, compile_only

FORMATS = ("q4_0", "q3_k", "q5_k", "q6_k", "iq4_xs", "nf4")


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def calls() -> Iterator[tuple[str, partial[Any]]]:
    tokens, frequencies = empty(128, dtype=torch.int64), empty(32, dtype=torch.float32)
    yield "once in a process, with a small kernel", partial(tk.softmax_topk, empty(1, 2), 1)
    yield "128 experts", partial(tk.softmax_topk, empty(16384, 128), 8)
    yield "128 experts", partial(tk.softmax_topk_dense, empty(16384, 128), 8)
    yield "64×512", partial(tk.tail_rope, empty(1, 128, 64, 512), tokens, frequencies)
    yield "32×128", partial(tk.rmsnorm_rope, empty(1, 128, 32, 128), empty(128), tokens, frequencies)
    yield "q4_0", partial(tk.quantize, empty(4096, 4096), "q4_0")
    yield "nested nf4", partial(tk.quantize, empty(4096, 4096), "nf4", nested=True)
    for format in FORMATS:
        w, stack = (empty_on_cpu(random_weights(format, shape, "meta")) for shape in ((4096, 4096), (128, 768, 2048)))
        yield format, partial(tk.dequantize, w, torch.bfloat16)
        for rows in (1, 4, 16, 64, 128):
            yield f"{format}, rows {rows}", partial(tk.linear, empty(rows, 4096), w)
        yield f"{format}, rows 4 of float32", partial(tk.linear, empty(4, 4096, dtype=torch.float32), w)
        for rows in (1, 64):
            experts = empty(rows, 8, dtype=torch.int32)
            yield f"{format}, tokens {rows}", partial(tk.expert_linear, empty(rows, 2048), stack, experts)
    for dim, dtype in ((128, torch.bfloat16), (256, torch.bfloat16), (512, torch.bfloat16), (128, torch.float32)):
        for name, queries in (("decode", 1), ("prefill", 4096)):
            q, kv = empty(1, queries, 16, dim, dtype=dtype), empty(1, 4096, 8, dim, dtype=dtype)
            yield f"{name}, dim {dim}, {dtype}", partial(tk.attention, q, kv, kv, soft_cap=50.0)
    part = (empty(1, 1, 16, 128, dtype=torch.float32), *[empty(1, 1, 16, dtype=torch.float32)] * 2)
    yield "2 partials", partial(tk.merge_attention, [part, part])


def cpu_seconds() -> float:
    """With those of ptxas, which is a child process."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    for name, call in calls():
        with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], compile_only(H100):
            start = cpu_seconds()
            call()
            print(f"{cpu_seconds() - start:5.1f}  {call.func.__name__}, {name}", flush=True)
