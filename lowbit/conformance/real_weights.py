"""Cases whose weights come from a GGUF file."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lowbit.conformance.case import Case, Recipe
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.formats import BLOCK_FORMATS
from lowbit.io import load_gguf
from lowbit.printing import one_line
from lowbit.tensor import QuantizedTensor

BATCHES = (1, 3, 16, 64, 140)  # rows of x, one for each kind of kernel
SAMPLED_ROWS = 16
SAMPLED_LINEAR_CASES = 10
PIECE_WEIGHTS = 2**22  # bounds the memory of the float64 reference

_open = functools.cache(load_gguf)


def file_cases(
    path: Path, ops: Sequence[str], formats: Sequence[str], seed: int, count: int | None, has_gpu: bool
) -> tuple[list[Recipe], list[str]]:
    """The cases, and notes on what they cover and leave out. Every backend gets a sample, and a GPU all the rows."""
    chosen, notes = _choose_tensors(path, formats)
    count = SAMPLED_LINEAR_CASES if count is None else count
    entries, recipes = _open(path).entries, list[Recipe]()
    for format, names in chosen.items():
        samples = [(name, None) for name in names]
        pieces = [(name, piece) for name in names for piece in _pieces(entries[name].shape)] if has_gpu else []
        parts = {
            "dequantize": [*samples, *pieces],
            "linear": [*_evenly(samples, count), *_evenly(pieces, max(len(pieces), len(BATCHES)))],
        }
        recipes += [
            Recipe(op, format, functools.partial(_case, path, op, *part, seed, index))
            for op in ops
            for index, part in enumerate(parts.get(op, ()))
        ]
    tally = ", ".join(f"{len(names)} {format}" for format, names in chosen.items())
    sample = f"a sample: {SAMPLED_ROWS} rows of each tensor, and {count} such samples of each format for linear."
    coverage = f"Backends on the GPU get every row. The others get {sample}" if has_gpu else f"No GPU, so {sample}"
    return recipes, [f"Checking tensors of {one_line(path.name)}: {tally or 'none'}.", *notes, coverage]


def _choose_tensors(path: Path, formats: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The names to check by format, and a note for each kind of tensor that is skipped."""
    chosen, skipped = defaultdict(list), defaultdict(list)
    for name, entry in _open(path).entries.items():
        if entry.load is None:
            reason = "lowbit cannot decode it"
        elif entry.format not in BLOCK_FORMATS:
            reason = "not quantised"
        elif formats and entry.format not in formats:
            reason = "not in --format"
        elif 0 in entry.shape:
            reason = "empty"
        else:
            chosen[entry.format].append(name)
            continue
        skipped[entry.format, reason].append(name)
    return chosen, [
        f"Skipped {len(names)} {format} ({reason}): {one_line(names[0])}{' and others' * (len(names) > 1)}."
        for (format, reason), names in skipped.items()
    ]


def _pieces(shape: tuple[int, ...]) -> list[range]:
    rows, step = math.prod(shape[:-1]), max(1, PIECE_WEIGHTS // shape[-1])
    return [range(first, min(first + step, rows)) for first in range(0, rows, step)]


def _evenly(parts: Sequence[tuple[str, range | None]], count: int) -> list[tuple[str, range | None]]:
    return [parts[i * len(parts) // count] for i in range(count)] if parts else []


def _case(path: Path, op: str, name: str, piece: range | None, seed: int, index: int) -> Case:
    whole = _open(path)[name]
    assert isinstance(whole, QuantizedTensor)
    draw, (n, k) = Draw(seed, op, whole.format, index), (math.prod(whole.shape[:-1]), whole.shape[-1])
    if piece is None:
        rows, which = np.sort(draw.random.choice(n, min(n, SAMPLED_ROWS), replace=False)), "sampled rows"
    else:
        rows, which = np.array(piece), f"rows {piece.start} to {piece.stop - 1}"
    w = QuantizedTensor.from_ggml(whole.arrays["data"].reshape(n, -1)[rows], whole.format, (len(rows), k))
    # Three dtypes and five batches, so that fifteen cases in a row have every pair.
    dtype = FLOAT_DTYPES[(index + seed) % len(FLOAT_DTYPES)]
    if op == "dequantize":
        arguments = {"w": w, "out_dtype": dtype}
    else:
        batch, texture = BATCHES[index % len(BATCHES)], draw.one_of("normal", "outliers")
        arguments = {"x": draw.floats((batch, k), dtype, texture=texture), "w": w}
    return Case(op, w.format, f"case {index}, {one_line(name)}, {which}", arguments, gpu_only=piece is not None)
