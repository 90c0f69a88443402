"""Any op on its `plain` call in bfloat16, beside a user's kernel and the read floor."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lowbit import triton_kernels as tk
from lowbit.arrays import BFLOAT16, describe, to_torch
from lowbit.bench.floors import read_us
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import copies_for, device_us, host_us, require_close
from lowbit.bench.weights import random_weights
from lowbit.conformance import Draw, Plain, Unsupported
from lowbit.conformance.calls import torch_dtypes
from lowbit.conformance.case import arrays_in, leaves, map_arrays
from lowbit.conformance.ops import OPS
from lowbit.tensor import QuantizedTensor

DEVICE = "cuda"
ROWS = (1, 16, 64)
SHAPES = ((4096, 4096), (14336, 4096))
SAMPLE = 1_000_003  # a prime, so that no two rows are equal
YOURS = "yours"
TOLERANCE = 0.05  # of the RMS. Both have passed the suite, so this is for a fault that only a large call shows.


def run(options: Options) -> Iterator[Row]:
    timed = set[tuple[str, str]]()
    for format, shape, rows in itertools.product(
        options.formats or [""], options.shapes or SHAPES, options.rows or ROWS
    ):
        arguments, sizes = plain_call(options.op, format, shape, rows)
        if (format, sizes) not in timed:  # not every op has both rows and weights
            timed.add((format, sizes))
            yield _measure(options, arguments, format, sizes, rows)


def plain_call(name: str, format: str, shape: tuple[int, int], rows: int) -> tuple[dict[str, Any], str]:
    """The arguments on the GPU, and the shapes of the first two."""
    plain, given = OPS[name].plain, _Quick(Draw(0, name, format, 0), BFLOAT16, rows, shape, timed=_weights)
    assert plain is not None
    arguments = torch_dtypes(map_arrays(lambda array: to_torch(array, DEVICE), plain(given)))
    return arguments, ", ".join("×".join(map(str, leaf.shape)) for leaf in leaves(arguments)[:2])


class _Quick(Plain):
    """Repeats a sample, since drawing a whole cache on the host would take longer than timing it."""

    def normal(self, *shape: int, dtype: Any = None) -> np.ndarray:
        return np.resize(super().normal(min(math.prod(shape), SAMPLE), dtype=dtype), shape)


def _weights(format: str, shape: tuple[int, ...]) -> QuantizedTensor:
    return random_weights(format, shape, DEVICE)


def _measure(options: Options, arguments: dict[str, Any], format: str, sizes: str, rows: int) -> Row:
    kernels = {OURS: _taking_a_dict(getattr(tk, options.op))}
    results = arrays_in(kernels[OURS](map_arrays(torch.clone, arguments)))
    if options.backend is not None:
        theirs = _taking_a_dict(getattr(options.backend, options.op))
        try:
            for got, expected in zip(arrays_in(theirs(map_arrays(torch.clone, arguments))), results, strict=True):
                if expected.is_floating_point():
                    require_close(f"your {options.op} ({describe(got)})", got, expected, TOLERANCE)
            kernels[YOURS] = theirs
        except Unsupported:
            sizes += ", which yours refuses"
    mutated = arrays_in([arguments[name] for name in OPS[options.op].definition.mutates])  # these are also results
    nbytes = sum(array.nbytes for array in (*arrays_in(arguments), *results[: len(results) - len(mutated)]))
    copies = [map_arrays(torch.clone, arguments) for _ in range(copies_for(nbytes))]
    times = {name: device_us(kernel, copies) for name, kernel in kernels.items()} | {"read floor": read_us(nbytes)}
    host = {name: host_us(lambda: kernel(arguments)) for name, kernel in kernels.items()}  # noqa: B023
    return Row(options.op, format, sizes, times, host, nbytes, format=format, batch=rows)


def _taking_a_dict(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    return lambda arguments: function(**arguments)
