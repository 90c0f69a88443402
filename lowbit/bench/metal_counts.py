"""What the Metal kernels do, counted without a GPU, beside llama.cpp's and MLX's. Counts are not speeds."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from torch.nn import functional

from lowbit import metal_kernels as mk
from lowbit.bench.metal_llama import LlamaCpp
from lowbit.bench.metal_mlx import Mlx
from lowbit.bench.metal_sass import machine_code
from lowbit.bench.results import OURS, counted
from lowbit.bench.timing import require_close
from lowbit.bench.weights import random_weights
from lowbit.formats import FORMATS
from lowbit.metal_kernels.emulator import counting
from lowbit.metal_kernels.emulator.dispatch import Launch
from lowbit.metal_kernels.formats import SPAN
from lowbit.metal_kernels.sources import shader_constant
from lowbit.tensor import QuantizedTensor

FORMAT_VERSION = 1
SHAPE = (128, 4096)
FEW_ROWS, TILE_ROWS = (2, 3, 4, 8, 9, 16), 32
FORMATS_FOR_MORE_ROWS = ("q4_0", "q4_k")
HEAD_SIZE, DECODING_KEYS, PREFILL_KEYS = 128, 4096, 1024
TOLERANCE = 0.03  # of the result's RMS


class Count(NamedTuple):
    """A figure is None where it cannot be told."""

    table: str
    case: str
    kernel: str
    figures: dict[str, float | None]


class Lowbit:
    fast_math = False
    linear = staticmethod(mk.linear)

    @staticmethod
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return mk.attention(q, k, v, last=k.shape[1])

    @staticmethod
    def weights_per_pass(format: str) -> int:
        return SPAN * shader_constant("linear.metal", "GEMV_COLUMNS")


def implementations(llama_cpp: Path | None, mlx: Path | None) -> dict[str, Any]:
    """Each has `linear`, `attention`, `fast_math`, and a `weights_per_pass` that is None for a format that it lacks."""
    peers = (("llama.cpp", LlamaCpp, llama_cpp), ("MLX", Mlx, mlx))
    return {OURS: Lowbit(), **{name: make(folder) for name, make, folder in peers if folder}}


def run(kernels: Mapping[str, Any], formats: Sequence[str] = (), rows: Sequence[int] = ()) -> Iterator[Count]:
    """Each result is checked before it is counted. With `formats` or `rows`, only the matmuls run."""
    torch.manual_seed(0)
    for count in rows or (1, *FEW_ROWS, TILE_ROWS):
        for format in formats or (FORMATS if count == 1 else FORMATS_FOR_MORE_ROWS):
            yield from _linear(kernels, random_weights(format, SHAPE, "cpu"), count)
    if not formats and not rows:
        for q_len, kv_len in ((1, DECODING_KEYS), (TILE_ROWS, PREFILL_KEYS)):
            yield from _attention(kernels, q_len, kv_len)


def _linear(kernels: Mapping[str, Any], w: QuantizedTensor, rows: int) -> Iterator[Count]:
    """In float32, which is what llama.cpp's kernels take."""
    x, weights = torch.randn(rows, SHAPE[1]), SHAPE[0] * SHAPE[1]
    expected = x @ mk.dequantize(w).T
    for name, kernel in kernels.items():
        if not (per_pass := kernel.weights_per_pass(w.format)):
            continue
        # A format with reordered columns permutes x in a launch before the matmul's.
        *_, launch = _launches(f"{name}'s linear in {w.format}", functools.partial(kernel.linear, x, w), expected)
        counts, case = launch.counts, f"{w.format}, {counted(rows, 'row')}"
        if rows == 1:
            code = machine_code(launch, kernel.fast_math)
            figures = {"instructions per weight": len(code.loop) / per_pass or None, "stack bytes": code.stack_bytes}
            yield Count("one row", w.format, name, figures | {"registers": code.registers})
            continue
        traffic: dict[str, float | None] = {
            "bytes loaded per weight": sum(counts.loaded) / weights,
            "threadgroup bytes per weight": (counts.threadgroup_loaded + counts.threadgroup_stored) / weights,
            "threadgroup memory": counts.threadgroup_memory,
        }
        yield Count("more rows", case, name, traffic)


def _attention(kernels: Mapping[str, Any], q_len: int, kv_len: int) -> Iterator[Count]:
    """One head in float16, over all keys."""
    q, k, v = (torch.randn(1, length, 1, HEAD_SIZE).half() for length in (q_len, kv_len, kv_len))
    queries, keys, values = (x.float().transpose(1, 2) for x in (q, k, v))
    expected = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)
    for name, kernel in kernels.items():
        launch, *_ = _launches(f"{name}'s attention", functools.partial(kernel.attention, q, k, v), expected)
        counts, code, tiles = launch.counts, machine_code(launch, kernel.fast_math), q_len * kv_len / 32**2
        figures: dict[str, float | None] = {"threadgroups": counts.threadgroups}
        if q_len > 1:
            figures = {
                "barriers per tile": counts.barriers / tiles,
                "bytes loaded per tile": sum(counts.loaded) / tiles,
                "threadgroup bytes per tile": (counts.threadgroup_loaded + counts.threadgroup_stored) / tiles,
            }
        figures |= {"threadgroup memory": counts.threadgroup_memory, "stack bytes": code.stack_bytes}
        title = "prefill attention, in tiles of 32 × 32" if q_len > 1 else "decoding attention"
        yield Count(title, f"{kv_len} keys", name, figures | {"registers": code.registers})


def _launches(name: str, call: Callable[[], torch.Tensor], expected: torch.Tensor) -> list[Launch]:
    with counting() as launches:
        require_close(name, call(), expected, TOLERANCE)
    return launches


def tables(counts: Sequence[Count]) -> Iterator[Table]:
    for title in dict.fromkeys(count.table for count in counts):
        members = [count for count in counts if count.table == title]
        table = Table("case", "kernel", title=title, box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in members[0].figures:
            table.add_column(heading, justify="right")
        for _, case, kernel, figures in members:
            cells = ("?" if value is None else f"{value:,.2f}".removesuffix(".00") for value in figures.values())
            table.add_row(case if kernel == OURS else "", kernel, *cells)
        yield table


def to_json(counts: Sequence[Count], environment: dict[str, str]) -> dict[str, Any]:
    rows = [count._asdict() for count in counts]
    return {"kind": "lowbit Metal counts", "version": FORMAT_VERSION, "environment": environment, "counts": rows}
