"""Times the candidates for each row of the tuning table on this machine's GPU, and writes its `tuning/` file.

    python scripts/tune_tiles.py [NAME ...]

With names, only the rows that start with one of them are tuned. Run `lowbit conform` on the GPU afterwards.
"""

import functools
import itertools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from lowbit import triton_kernels as tk
from lowbit.bench.attention import Problem
from lowbit.bench.compile_ahead import compile_ahead
from lowbit.bench.results import WrongResult
from lowbit.bench.timing import copies_for, device_us, require_close
from lowbit.bench.weights import random_weights
from lowbit.caches import clear_caches
from lowbit.triton_kernels.launch import card
from lowbit.triton_kernels.tuning import Tile, path_for, tiles_for

DEVICE = "cuda"
MIN_GAIN = 1.03  # a smaller one may be noise, and the present tile stays
TOLERANCE = 0.0625  # two steps of bfloat16 at four times the RMS of a row of the result
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32


class Linear(NamedTuple):
    format: str
    shape: tuple[int, int]
    rows: int
    dtype: torch.dtype

    op = "linear"

    def inputs(self, device: str) -> list[Any]:
        x = torch.randn(self.rows, self.shape[1], dtype=self.dtype, device=device)
        return [x, random_weights(self.format, self.shape, device)]


class Experts(NamedTuple):
    format: str
    tokens: int

    op = "expert_linear"

    def inputs(self, device: str) -> list[Any]:
        x, scores = torch.randn(self.tokens, 2048, dtype=BFLOAT16, device=device), torch.rand(self.tokens, 128)
        return [x, random_weights(self.format, (128, 768, 2048), device), scores.topk(8).indices.to(device)]


class Attention(NamedTuple):
    problem: Problem
    q_dtype: torch.dtype = BFLOAT16
    kv_dtype: torch.dtype = BFLOAT16

    op = "attention"

    def inputs(self, device: str) -> list[Any]:
        q, k, v = self.problem.inputs(device)
        return [q.to(self.q_dtype), k.to(self.kv_dtype), v.to(self.kv_dtype)]


class Trial(NamedTuple):
    """The calls that reach a row of the table, and the values to try in each of its fields."""

    cases: Sequence[Linear | Experts | Attention]
    choices: dict[str, Sequence[int]]


def linears(formats: str, shapes: Sequence[tuple[int, int]], rows: int, dtype: torch.dtype = BFLOAT16) -> list[Linear]:
    return [Linear(format, shape, rows, dtype) for format in formats.split() for shape in shapes]


def prefill(dim: int, *dtypes: torch.dtype) -> list[Attention]:
    return [Attention(Problem("", 1, 4096, 4096, 4096 // dim, 2048 // dim, dim), *dtypes)]


def decode(dims: Sequence[int], *dtypes: torch.dtype) -> list[Attention]:
    sizes = itertools.product(((1, 1, 8192), (32, 1, 2048)), dims)
    return [Attention(Problem("", *lengths, 4096 // dim, 2048 // dim, dim), *dtypes) for lengths, dim in sizes]


SHORT, NARROW, WIDE = [(4096, 1024), (32000, 768)], [(4096, 4096), (4096, 14336)], [(14336, 4096), (28672, 8192)]
CUDA_CORES = {"rows": (2, 4, 8), "threads": (32, 64, 128)}
FEW_ROWS = {"warps": (4, 8), "registers": (128, 168)}
CLUSTERED = {"rows": (32, 64, 128), "registers": (128, 168)}
NARROW_STAGED = {"registers": (168, 200), "w_spans": (2, 3), "x_spans": (2, 3), "x_stages": (1,), "wgmmas": (4,)}
WIDE_STAGED = {"registers": (200, 240), "w_spans": (2,), "x_spans": (1,), "x_stages": (2, 4), "wgmmas": (2, 4)}
DECODE = {"keys": (32, 64), "warps": (4, 8), "stages": (2, 3)}

# The rows that serve other cards are left out.
TRIALS = {
    "cuda_cores, tokens 1, short k": Trial(linears("q4_0 nf4", SHORT, 1), CUDA_CORES),
    "cuda_cores, tokens 1, long k": Trial(linears("q4_0 q6_k nf4", NARROW + WIDE, 1), CUDA_CORES),
    "cuda_cores, tokens 1, long k, 8-bit codes": Trial(linears("q8_0", NARROW + WIDE, 1), CUDA_CORES),
    "cuda_cores, tokens 4, short k": Trial(linears("q4_k", SHORT, 4, FLOAT32), CUDA_CORES),
    "cuda_cores, tokens 4, long k": Trial(linears("q4_k", NARROW, 4, FLOAT32), CUDA_CORES),
    "few_rows, columns 8, one wave": Trial(linears("q4_k q5_k", NARROW, 4), FEW_ROWS),
    "few_rows, columns 8": Trial(linears("q4_k q5_k", WIDE, 4), FEW_ROWS),
    "few_rows, columns 8, staged, one wave": Trial(linears("q3_k", [(4096, 8192), (4096, 14336)], 1), FEW_ROWS),
    "few_rows, columns 8, staged": Trial(linears("q3_k", WIDE, 1), FEW_ROWS),
    **{f"clustered, tokens {m}": Trial(linears("q5_k nf4", NARROW + WIDE, m), CLUSTERED) for m in (8, 16)},
    "clustered, tokens 32": Trial(linears("q5_k q4_0", [(1024, 4096), (768, 2048)], 32), CLUSTERED),
    "staged, tokens 32, rows 64": Trial(linears("q5_k nf4", [(14336, 4096), (128256, 4096)], 32), NARROW_STAGED),
    "staged, tokens 64, rows 64": Trial(linears("q5_k nf4", NARROW, 64), NARROW_STAGED),
    "staged, tokens 128, rows 64": Trial(linears("q5_k nf4", NARROW, 128), NARROW_STAGED),
    "staged, tokens 128, rows 128": Trial(linears("q5_k nf4", WIDE, 128), NARROW_STAGED | {"x_spans": (2,)}),
    **{f"staged, tokens {m}, rows 128": Trial(linears("q5_k nf4", WIDE, m), WIDE_STAGED) for m in (160, 192, 256)},
    "staged, tokens 32, experts": Trial([Experts("q4_k", 384)], NARROW_STAGED | {"registers": (128,)}),
    "staged, tokens 128, experts": Trial([Experts("q4_k", 4096)], WIDE_STAGED | {"registers": (128, 200)}),
    "staged, tokens 256, experts": Trial([Experts("q4_k", 8192)], WIDE_STAGED),
    "specialised, width 64": Trial(prefill(64), {"keys": (64, 128)}),
    "specialised, width 128": Trial(prefill(128), {"keys": (64, 128)}),
    "specialised, width 256": Trial(prefill(256), {"keys": (32, 64)}),
    # On Hopper these two serve only small calls, and heads that TMA cannot read.
    "prefill, width 128": Trial(
        prefill(60) + prefill(100), {"rows": (64, 128), "keys": (64, 128), "warps": (4, 8), "stages": (2, 3)}
    ),
    "prefill, width 256": Trial(prefill(204), {"rows": (64, 128), "keys": (32, 64), "warps": (8,), "stages": (2, 3)}),
    "prefill, wider": Trial(prefill(512), {"rows": (64,), "keys": (16, 32), "warps": (8,), "stages": (1, 2)}),
    "prefill, float32": Trial(
        prefill(128, FLOAT32, FLOAT32), {"rows": (64,), "keys": (32, 64), "warps": (4,), "stages": (2, 3)}
    ),
    "decode, width 256": Trial(decode((128, 256)), DECODE),
    "decode, wider": Trial(decode((512,)), DECODE | {"keys": (16, 32)}),
    "decode, mixed types": Trial(decode((128,), FLOAT32, BFLOAT16), DECODE),
    "decode, float32": Trial(decode((128,), FLOAT32, FLOAT32), DECODE),
}


def present_table() -> dict[str, Tile]:
    return tiles_for(card(torch.device(DEVICE, 0)).capability)


def candidates(name: str) -> list[Tile]:
    """The present tile comes first."""
    present, choices = present_table()[name], TRIALS[name].choices
    every = (dict(zip(choices, values)) for values in itertools.product(*choices.values()))
    return [present, *(tile for tile in every if tile != present)]


def call_with(name: str, tile: Tile, op: str, *inputs: Any) -> torch.Tensor:
    """No cached plan may hold another tile, nor keep this one afterwards."""
    clear_caches()
    try:
        with mock.patch.dict(tiles_for(card(inputs[0].device).capability), {name: tile}):
            return getattr(tk, op)(*inputs)
    finally:
        clear_caches()


def time_candidates(name: str) -> list[tuple[float, Tile]]:
    """The geometric mean of the microseconds over the cases, for each tile whose results are the present one's."""
    right = [(tile, []) for tile in candidates(name)]
    for case in TRIALS[name].cases:
        first = case.inputs(DEVICE)
        sets = [first, *(case.inputs(DEVICE) for _ in range(copies_for(sum(x.nbytes for x in first)) - 1))]
        expected = call_with(name, present_table()[name], case.op, *first).float()
        rms = expected.square().mean(dim=-1, keepdim=True).sqrt()
        for tile, times in list(right):
            call = functools.partial(call_with, name, tile, case.op)
            try:
                require_close(f"{name} with {tile}", call(*first) / rms, expected / rms, TOLERANCE)
            except WrongResult as wrong:
                print("FAIL:", wrong)
                right.remove((tile, times))
            else:
                times.append(device_us(lambda inputs, call=call: call(*inputs), sets, 8))
    return [(statistics.geometric_mean(times), tile) for tile, times in right]


def choose(present: Tile, timed: Sequence[tuple[float, Tile]]) -> Tile:
    return min(timed, key=lambda pair: pair[0] * (1 if pair[1] == present else MIN_GAIN))[1]


def rewrite(path: Path, table: dict[str, Tile]) -> None:
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(tile)}" for name, tile in table.items())
    path.write_text(f"{{\n{rows}\n}}\n", encoding="utf-8")


def tune(names: Sequence[str], path: Path) -> None:
    batches = []
    for name in names:
        calls = [(case.op, *case.inputs("meta")) for case in TRIALS[name].cases]
        batches += [[functools.partial(call_with, name, tile, *call) for call in calls] for tile in candidates(name)]
    compile_ahead(card(torch.device(DEVICE, 0)), batches)

    table = dict(present_table())
    for name in names:
        timed = time_candidates(name)
        table[name] = choose(table[name], timed)
        for microseconds, tile in sorted(timed, key=lambda pair: pair[0]):
            print(f"{name:30} {microseconds:8.1f} µs  {tile}", "chosen" * (tile == table[name]), flush=True)
        rewrite(path, table)


if __name__ == "__main__":
    if not (wanted := [name for name in TRIALS if name.startswith(tuple(sys.argv[1:] or [""]))]):
        sys.exit(f"No row starts with {' or '.join(sys.argv[1:])}. The rows are: {'; '.join(TRIALS)}.")
    if not torch.cuda.is_available():
        sys.exit("Tuning needs an NVIDIA GPU, and torch finds none.")
    torch.manual_seed(0)
    tune(wanted, path_for(card(torch.device(DEVICE, 0)).capability))
