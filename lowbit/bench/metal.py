"""The Metal kernels on an Apple GPU, beside torch's dense ops, in float16."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from lowbit import metal_kernels as mk
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import REPLAYS, WARM_UP_REPLAYS, require_close
from lowbit.bench.weights import random_weights
from lowbit.tensor import QuantizedTensor

DEVICE = "mps"
FORMATS = ("q4_0", "q5_k", "nf4")
ROWS = (1, 4, 64, 512)
SHAPES = ((4096, 4096), (14336, 4096))
ATTENTION_SHAPES = ((1, 4096, 32, 128), (1024, 1024, 32, 128))  # q_len, kv_len, heads, dim

CALLS_PER_BURST = 8
TOLERANCE = 0.03  # of the result's RMS; torch's side is rounded to float16 too


def run(options: Options) -> Iterator[Row]:
    if not torch.backends.mps.is_available():
        raise RuntimeError("The metal suite needs an Apple GPU, and torch finds none. Emulated kernels are not timed.")
    for format in options.formats or FORMATS:
        for shape in options.shapes or SHAPES:
            w = random_weights(format, shape, DEVICE)
            dense = mk.dequantize(w, torch.float16)
            for rows in options.rows or ROWS:
                yield _linear(w, dense, rows)
    for sizes in ATTENTION_SHAPES:
        yield _attention(*sizes)


def _linear(w: QuantizedTensor, dense: torch.Tensor, rows: int) -> Row:
    n, k = w.shape
    x = torch.randn(rows, k, dtype=torch.float16, device=DEVICE)
    group = f"{w.format}, {counted(rows, 'row')}"
    times = _compare(f"linear ({group})", lambda: mk.linear(x, w), lambda: functional.linear(x, dense))
    return Row("linear", group, f"{n}×{k}", times, nbytes=w.nbytes + 2 * rows * (n + k), flops=2 * rows * n * k)


def _attention(q_len: int, kv_len: int, heads: int, dim: int) -> Row:
    """Every query sees every key, since torch aligns a causal mask to the start of the keys."""
    q, k, v = (torch.randn(1, n, heads, dim, dtype=torch.float16, device=DEVICE) for n in (q_len, kv_len, kv_len))
    queries, keys, values = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    times = _compare(
        "attention",
        lambda: mk.attention(q, k, v, last=kv_len),
        lambda: functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2),
    )
    nbytes, flops = 2 * q.nbytes + k.nbytes + v.nbytes, 4 * q_len * kv_len * heads * dim
    return Row("attention", f"q_len {q_len}", f"{kv_len} keys, {heads}×{dim}", times, nbytes=nbytes, flops=flops)


def _compare(name: str, ours: Callable[[], torch.Tensor], dense: Callable[[], torch.Tensor]) -> dict[str, float]:
    require_close(name, ours(), dense(), TOLERANCE)
    return {OURS: _wall_us(ours), "torch": _wall_us(dense)}


def _wall_us(call: Callable[[], torch.Tensor]) -> float:
    """Median microseconds per call. MPS has no graphs to replay, so this includes the host's work, on warm inputs."""
    times = []
    for _ in range(WARM_UP_REPLAYS + REPLAYS):
        torch.mps.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_PER_BURST):
            call()
        torch.mps.synchronize()
        times.append((time.perf_counter() - start) / CALLS_PER_BURST * 1e6)
    return statistics.median(times[WARM_UP_REPLAYS:])
