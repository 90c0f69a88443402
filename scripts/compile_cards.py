"""Compiles the kernels for NVIDIA cards that need not be present, on all cores, and checks that they fit those cards.

    python scripts/compile_cards.py [sm_80 sm_86 ...]

ptxas refuses any instruction that a card lacks. The oldest card gets every representative format, and the others two.
"""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lowbit import triton_kernels as tk
from lowbit.arrays import BFLOAT16, to_torch
from lowbit.bench.compile_ahead import empty_on_cpu
from lowbit.bench.weights import random_weights
from lowbit.conformance import Draw, Plain
from lowbit.conformance.calls import torch_dtypes
from lowbit.conformance.case import map_arrays
from lowbit.conformance.ops import OPS
from lowbit.conformance.representatives import representatives
from lowbit.pages import page_words
from lowbit.triton_kernels.launch import A100, CARDS, H100, Card, compile_only

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TENSOR_MEMORY_COLUMNS = 512  # of an sm_100 SM
SPELLED_OUT = ("linear", "expert_linear", "dequantize", "attention", "paged_attention")

Call = partial[Any]


def calls_for(card: Card) -> Iterator[Call]:
    for format in representatives() if card == A100 else ("q4_k", "nf4"):
        yield partial(dequantize, format)
        yield from (partial(linear, format, rows) for rows in (1, 4, 64))
    yield from (partial(linear, "q4_k", rows, FP16) for rows in (8, 16, 32))
    yield partial(linear, "q8_0", 4, FP32)
    yield partial(linear, "q4_k", 256, bias=True, activations="fp8")
    yield from (partial(expert_linear, "q4_k", tokens) for tokens in (1, 256))

    for queries, dim in itertools.product((1, 1024), (64, 128, 256, 512)):
        yield partial(attention, queries, dim, BF16, BF16)
    for queries, dim, kv_dtype in ((1, 256, FP16), (1, 512, FP32), (1024, 128, FP32)):
        yield partial(attention, queries, dim, FP32, kv_dtype)
    for queries, dim, format in ((1, 128, "q4_0"), (1, 256, "q8_0"), (1, 512, "fp8"), (1, 512, "bfloat16")):
        yield partial(paged_attention, queries, dim, format)
    yield partial(paged_attention, 1024, 128, "fp8")

    for op in OPS.values():
        if op.name.removesuffix("_partial") not in SPELLED_OUT:
            formats = [format for format in ("q4_0", "nf4") if format in op.formats] or [""]
            yield from (partial(plain_call, op.name, format) for format in formats)


def weights(format: str, *shape: int) -> Any:
    return empty_on_cpu(random_weights(format, shape, "meta"))


def dequantize(format: str) -> None:
    tk.dequantize(weights(format, 4096, 4096), BF16)


def linear(format: str, rows: int, dtype: torch.dtype = BF16, bias: bool = False, **options: Any) -> None:
    x = torch.empty(rows, 4096, dtype=dtype)
    tk.linear(x, weights(format, 4096, 4096), x[0] if bias else None, **options)


def expert_linear(format: str, tokens: int) -> None:
    experts = torch.empty(tokens, 2, dtype=torch.int32)
    tk.expert_linear(torch.empty(tokens, 2048, dtype=BF16), weights(format, 8, 768, 2048), experts)


def attention(queries: int, dim: int, q_dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
    cache = torch.empty(1, 4096, 8, dim, dtype=kv_dtype)
    tk.attention(torch.empty(1, queries, 32, dim, dtype=q_dtype), cache, cache, soft_cap=50.0)


def paged_attention(queries: int, dim: int, format: str) -> None:
    q, pool = torch.empty(1, queries, 32, dim, dtype=BF16), torch.empty(64, 8, page_words(format, dim)).short()
    table, lengths = torch.empty(1, 64, dtype=torch.int32), torch.empty(1, dtype=torch.int32)
    tk.paged_attention(q, pool, pool, table, lengths, key_format=format, value_format=format)


def plain_call(op: str, format: str) -> None:
    """As `lowbit bench --op` makes it, with its options on."""
    plain = OPS[op].plain
    assert plain is not None
    given = Plain(Draw(0, op, format, 0), BFLOAT16, 1, (1024, 1024), True, lambda name, shape: weights(name, *shape))
    getattr(tk, op)(**torch_dtypes(map_arrays(to_torch, plain(given))))


def compile_call(card: Card, call: Callable[[], Any]) -> list[Any]:
    """The metadata of the call's kernels. Raises if one does not compile for the card, or cannot start on it."""
    with compile_only(card) as kernels:
        call()
    launches = [kernel.metadata for kernel in kernels]
    for launch in launches:
        if launch.shared > card.shared_memory or (launch.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
            raise ValueError(f"{launch.name} needs {launch.shared} shared bytes and {launch.tmem_size} TMEM columns.")
        if card.capability < 90 and (launch.num_ctas > 1 or launch.launch_pdl):
            raise ValueError(f"{launch.name} starts in a cluster or with PDL.")
    return launches


def report(job: tuple[str, Call]) -> tuple[bool, str]:
    name, call = job
    title = f"{name} {call.func.__name__} {' '.join(map(str, call.args))}"
    try:
        launches = compile_call(CARDS[name], call)
    except Exception as error:
        return False, f"FAIL {title}: {error}"
    return True, f"ok   {title}: {', '.join(f'{launch.name} {launch.shared / 1024:.0f} KiB' for launch in launches)}"


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name, card in CARDS.items() if card != H100]
    if unknown := [name for name in names if name not in CARDS]:
        sys.exit(f"There is no card {unknown[0]}. The cards are {', '.join(CARDS)}.")
    jobs, failures = [(name, call) for name in names for call in calls_for(CARDS[name])], 0
    with multiprocessing.get_context("fork").Pool() as pool:
        for passed, line in pool.imap(report, jobs):
            failures += not passed
            print(line, flush=True)
    print(f"{len(jobs)} calls, {failures} failed")
    sys.exit(failures > 0)
