"""The seconds that first calls take, with an empty cache. Run it as `python scripts/compile_times.py`.

Without a GPU it only compiles them, for an H100.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lowbit import triton_kernels as tk
from lowbit.bench.weights import random_weights
from lowbit.triton_kernels.launch import H100, compile_only

FORMATS = ("q4_0", "q3_k", "q5_k", "q6_k", "iq4_xs", "nf4")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def calls() -> Iterator[tuple[str, partial[Any]]]:
    tokens, frequencies = zeros(128, dtype=torch.int64), zeros(32, dtype=torch.float32)
    yield "once in a process, with a small kernel", partial(tk.softmax_topk, zeros(1, 2), 1)
    yield "128 experts", partial(tk.softmax_topk, zeros(16384, 128), 8)
    yield "128 experts", partial(tk.softmax_topk_dense, zeros(16384, 128), 8)
    yield "64×512", partial(tk.tail_rope, zeros(1, 128, 64, 512), tokens, frequencies)
    yield "32×128", partial(tk.rmsnorm_rope, zeros(1, 128, 32, 128), zeros(128), tokens, frequencies)
    yield "q4_0", partial(tk.quantize, zeros(4096, 4096), "q4_0")
    yield "nested nf4", partial(tk.quantize, zeros(4096, 4096), "nf4", nested=True)
    for format in FORMATS:
        w, stack = (random_weights(format, shape, DEVICE) for shape in ((4096, 4096), (128, 768, 2048)))
        yield format, partial(tk.dequantize, w, torch.bfloat16)
        for rows in (1, 4, 16, 64, 128):
            yield f"{format}, rows {rows}", partial(tk.linear, zeros(rows, 4096), w)
        yield f"{format}, rows 4 of float32", partial(tk.linear, zeros(4, 4096, dtype=torch.float32), w)
        for rows in (1, 64):
            experts = zeros(rows, 8, dtype=torch.int32)
            yield f"{format}, tokens {rows}", partial(tk.expert_linear, zeros(rows, 2048), stack, experts)
    for dim, dtype in ((128, torch.bfloat16), (256, torch.bfloat16), (512, torch.bfloat16), (128, torch.float32)):
        for name, queries in (("decode", 1), ("prefill", 4096)):
            q, kv = zeros(1, queries, 16, dim, dtype=dtype), zeros(1, 4096, 8, dim, dtype=dtype)
            yield f"{name}, dim {dim}, {dtype}", partial(tk.attention, q, kv, kv, soft_cap=50.0)
    part = (zeros(1, 1, 16, 128, dtype=torch.float32), *[zeros(1, 1, 16, dtype=torch.float32)] * 2)
    yield "2 partials", partial(tk.merge_attention, [part, part])


def report(name: str, call: partial[Any]) -> None:
    mode = contextlib.nullcontext() if DEVICE == "cuda" else compile_only(H100)
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"], mode:
        start = time.perf_counter()
        call()
        print(f"{time.perf_counter() - start:5.1f}  {call.func.__name__}, {name}", flush=True)


if __name__ == "__main__":
    for name, call in calls():
        report(name, call)
