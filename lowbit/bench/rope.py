"""Both RoPE ops on bfloat16, beside the same formulas in torch and a copy of as many bytes."""

import functools
from collections.abc import Callable, Iterator

import torch

from lowbit import triton_kernels as tk
from lowbit.bench import plain_torch
from lowbit.bench.floors import copy_us
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import copies_for, device_us, host_us, require_close
from lowbit.rope import rope_frequencies

DEVICE = "cuda"
TOKENS = (1, 4096)
TAIL_SHAPE = (64, 512, 64)  # DeepSeek-V4's heads, dim and rope_dim
NORM_SHAPES = ((32, 128, 128), (16, 256, 256))  # the queries of Gemma 3 at 27B and 12B
TOLERANCE = 0.04  # half a bfloat16 step at 16 times the result's RMS


def run(options: Options) -> Iterator[Row]:
    for tokens in options.rows or TOKENS:
        yield _measure(tk.tail_rope, plain_torch.tail_rope, tokens, *TAIL_SHAPE)
        for heads, dim, rope_dim in NORM_SHAPES:
            weight = 1 + 0.1 * torch.randn(dim, dtype=torch.bfloat16, device=DEVICE)
            yield _measure(tk.rmsnorm_rope, plain_torch.rmsnorm_rope, tokens, heads, dim, rope_dim, weight=weight)
        torch.compiler.reset()  # or torch would stop compiling after eight shapes


def _measure(
    ours: Callable, peer: Callable, tokens: int, heads: int, dim: int, rope_dim: int, **arguments: torch.Tensor
) -> Row:
    nbytes = 4 * tokens * heads * dim
    copies = min(64, copies_for(nbytes // 2))
    inputs = [torch.randn(1, tokens, heads, dim, dtype=torch.bfloat16, device=DEVICE) for _ in range(copies)]
    arguments["positions"] = torch.arange(100, 100 + tokens, device=DEVICE)
    arguments["frequencies"] = torch.from_numpy(rope_frequencies(rope_dim, 10_000)).to(DEVICE)
    x, times = inputs[0], {}
    expected = peer(x.float(), **arguments)
    for name, function in {OURS: ours, "eager": peer, "compiled": torch.compile(peer, dynamic=False)}.items():
        require_close(f"{name} {ours.__name__}", function(x, **arguments), expected, TOLERANCE)
        times[name] = device_us(functools.partial(function, **arguments), inputs, 8)
    times["copy"] = copy_us(nbytes)
    host = {OURS: host_us(lambda: ours(x, **arguments))}
    return Row(ours.__name__, counted(tokens, "token"), f"{heads}×{dim}", times, host, nbytes, batch=tokens)
