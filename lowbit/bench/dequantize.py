"""`dequantize` to bfloat16, beside bitsandbytes and a copy of as many bytes."""

import functools
from collections.abc import Iterator

import jax
import torch

from lowbit import ref
from lowbit import triton_kernels as tk
from lowbit.arrays import to_numpy, to_torch
from lowbit.bench import peer_bitsandbytes
from lowbit.bench.compile_ahead import Calls
from lowbit.bench.floors import copy_us
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import device_us, host_us, require_close
from lowbit.bench.weights import cold_copies, random_weights
from lowbit.formats import FORMATS

DEVICE = "cuda"
SHAPES = ((14336, 4096),)


def run(options: Options) -> Iterator[Row]:
    for format in options.formats or FORMATS:
        for shape in options.shapes or SHAPES:
            yield _measure(format, shape)


def first_calls(options: Options) -> Iterator[Calls]:
    for format in options.formats or FORMATS:
        weights = [random_weights(format, shape, "meta") for shape in options.shapes or SHAPES]
        yield [functools.partial(tk.dequantize, w, torch.bfloat16) for w in weights]


def _measure(format: str, shape: tuple[int, int]) -> Row:
    w, decode = random_weights(format, shape, DEVICE), functools.partial(tk.dequantize, out_dtype=torch.bfloat16)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = to_torch(ref.dequantize(w.map(to_numpy), "bfloat16")).to(DEVICE)
    require_close(f"dequantize ({format})", decode(w), expected, 0)
    weights, nbytes = cold_copies(w), w.nbytes + expected.nbytes
    times = {OURS: device_us(decode, weights, 8)}
    if peer_bitsandbytes.can_decode(format):
        converted = [peer_bitsandbytes.convert(copy) for copy in weights]
        require_close("bitsandbytes", peer_bitsandbytes.dequantize(converted[0]), expected, 0.05)
        times["bitsandbytes"] = device_us(peer_bitsandbytes.dequantize, converted, 8)
    times["copy"] = copy_us(nbytes)
    host = {OURS: host_us(lambda: decode(w))}
    return Row("dequantize", format, f"{shape[0]}×{shape[1]}", times, host, nbytes, format=format)
