"""The Metal kernels on an Apple GPU, in float16, beside torch's dense ops and, if it is installed, MLX."""

import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from lowbit import metal_kernels as mk
from lowbit.bench import metal_mlx
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import REPLAYS, WARM_UP_REPLAYS, require_close
from lowbit.bench.weights import random_weights
from lowbit.tensor import QuantizedTensor

DEVICE = "mps"
FORMATS = ("q4_0", "q8_0", "q5_k", "nf4")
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
    if w.format in metal_mlx.FORMATS and (mx := _mlx()):
        codes, *factors = metal_mlx.repacked(w, x.dtype)
        mode, factors = ("mxfp4", factors[:1]) if w.format == "mxfp4" else ("affine", factors)
        arrays = _in_mlx(mx, x, codes.view(torch.uint32).view(n, -1), *(factor.view(n, -1) for factor in factors))
        options = {"group_size": metal_mlx.GROUP_SIZE, "bits": w.declaration.values.width, "mode": mode}
        times |= _time_mlx(mx, lambda: mx.quantized_matmul(*arrays, **options), functional.linear(x, dense))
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
    if mx := _mlx():
        arrays, expected = _in_mlx(mx, queries, keys, values), mk.attention(q, k, v, last=kv_len).transpose(1, 2)
        times |= _time_mlx(mx, lambda: mx.fast.scaled_dot_product_attention(*arrays, scale=dim**-0.5), expected)
    nbytes, flops = 2 * q.nbytes + k.nbytes + v.nbytes, 4 * q_len * kv_len * heads * dim
    return Row("attention", f"q_len {q_len}", f"{kv_len} keys, {heads}×{dim}", times, nbytes=nbytes, flops=flops)


def _compare(name: str, ours: Callable[[], torch.Tensor], dense: Callable[[], torch.Tensor]) -> dict[str, float]:
    require_close(name, ours(), dense(), TOLERANCE)
    return {name: _wall_us(call, lambda _: torch.mps.synchronize()) for name, call in ((OURS, ours), ("torch", dense))}


def _mlx() -> Any:
    return importlib.util.find_spec("mlx") and importlib.import_module("mlx.core")


def _in_mlx(mx: Any, *tensors: torch.Tensor) -> list[Any]:
    return [mx.array(tensor.cpu().numpy()) for tensor in tensors]


def _time_mlx(mx: Any, call: Callable[[], Any], expected: torch.Tensor) -> dict[str, float]:
    require_close("MLX", torch.from_numpy(np.array(call())), expected.cpu(), TOLERANCE)
    return {"MLX": _wall_us(call, mx.eval)}


def _wall_us(call: Callable[[], Any], finish: Callable[[list[Any]], Any]) -> float:
    """Median microseconds per call. MPS has no graphs to replay, so this includes the host's work, on warm inputs."""
    times = []
    for _ in range(WARM_UP_REPLAYS + REPLAYS):
        start = time.perf_counter()
        finish([call() for _ in range(CALLS_PER_BURST)])
        times.append((time.perf_counter() - start) / CALLS_PER_BURST * 1e6)
    return statistics.median(times[WARM_UP_REPLAYS:])
