"""`softmax_topk` on float16 logits, beside the usual three lines of torch."""

import functools
from collections.abc import Callable, Iterator

import torch

from lowbit import triton_kernels as tk
from lowbit.bench import plain_torch
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import copies_for, device_us, host_us, require_close

DEVICE = "cuda"
SHAPES = ((1, 128, 8), (16384, 8, 2), (16384, 128, 8))  # rows, experts, k


def run(options: Options) -> Iterator[Row]:
    for shape in SHAPES:
        yield _measure(*shape)


def _measure(rows: int, experts: int, k: int) -> Row:
    inputs = [torch.randn(rows, experts, device=DEVICE).half() for _ in range(min(128, copies_for(2 * rows * experts)))]
    eager = plain_torch.softmax_topk
    routers: dict[str, Callable] = {
        OURS: tk.softmax_topk,
        "eager": eager,
        "compiled": torch.compile(eager, dynamic=False),
    }
    logits, times = inputs[0], {}
    best = logits.topk(k).values
    for name, router in routers.items():
        weights, indices = router(logits, k)
        # torch breaks ties either way, so compare the logits that were chosen and not their indices.
        require_close(f"{name} router", logits.gather(1, indices.long()), best, 0)
        require_close(f"{name} router", weights, best.double().softmax(dim=-1), 1e-5)
        times[name] = device_us(functools.partial(router, k=k), inputs)
    host = {OURS: host_us(lambda: tk.softmax_topk(logits, k))}
    return Row("softmax_topk", f"{rows}×{experts}", f"k = {k}", times, host, logits.nbytes + 8 * rows * k, batch=rows)
