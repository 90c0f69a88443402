"""One step of `paged_attention`, beside the fastest kernels for a contiguous bfloat16 cache of the same numbers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from lowbit import triton_kernels as tk
from lowbit.bench.attention import cudnn_attention
from lowbit.bench.compile_ahead import Calls
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.targets import CACHE_FORMATS, cache_group
from lowbit.bench.timing import copies_for, device_us, host_us, require_close
from lowbit.pages import PAGE_TOKENS, page_words

DEVICE = "cuda"
TOKENS, HEADS, KV_HEADS = 131072, 32, 8
SHAPES = ((1, 128), (16, 128), (1, 64), (1, 256))  # the sequences that share the tokens, and the head size
TOLERANCE = 0.04  # roundings to bfloat16 of K, V, the probabilities and the result, in units of the result's RMS
CASES = list(dict.fromkeys(cache_group(formats, dim) for _, dim in SHAPES for formats in CACHE_FORMATS))


def run(options: Options) -> Iterator[Row]:
    for batch, dim, pairs in _problems(options):
        q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in _shapes(batch, dim))
        dense = [[q, k.clone(), v.clone()] for _ in range(copies_for(k.nbytes + v.nbytes))]
        peers = {"attention": device_us(lambda inputs: tk.attention(*inputs), dense)}
        dense = [[x.transpose(1, 2).contiguous() for x in inputs] for inputs in dense]
        peers["cuDNN"] = device_us(cudnn_attention, dense)
        del dense
        for formats in pairs:
            yield _measure(q, k, v, formats, peers)


def first_calls(options: Options) -> Iterator[Calls]:
    for batch, dim, pairs in _problems(options):
        q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in _shapes(batch, dim))
        yield [functools.partial(tk.attention, q, k, v)]
        for formats in pairs:
            yield [functools.partial(_write_and_attend, q, k, v, formats)]


def _problems(options: Options) -> Iterator[tuple[int, int, list[tuple[str, str]]]]:
    for batch, dim in SHAPES:
        if pairs := [each for each in CACHE_FORMATS if not options.groups or cache_group(each, dim) in options.groups]:
            yield batch, dim, pairs


def _shapes(batch: int, dim: int) -> list[tuple[int, ...]]:
    return [(batch, 1, HEADS, dim), *[(batch, TOKENS // batch, KV_HEADS, dim)] * 2]


def _write_and_attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, formats: tuple[str, str]) -> tuple[Any, ...]:
    """Gives the call, its pools in shuffled pages, its result, and that of `attention` on the decoded pages."""
    (batch, length, _, dim), pages, device = k.shape, TOKENS // PAGE_TOKENS, q.device
    table = torch.randperm(pages, dtype=torch.int32).view(batch, -1).to(device)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=device)
    pools = [torch.empty(pages, KV_HEADS, page_words(name, dim), dtype=torch.int16, device=device) for name in formats]
    named: dict[str, Any] = {"key_format": formats[0], "value_format": formats[1]}
    tk.write_pages(k, v, pools[0], pools[1], table, torch.arange(length, device=device), **named)
    k, v = (tk.read_pages(pool, table, lengths, format=name, out_dtype=q.dtype) for pool, name in zip(pools, formats))

    def attend(pools: list[torch.Tensor]) -> torch.Tensor:
        return tk.paged_attention(q, pools[0], pools[1], table, lengths, **named)

    return attend, pools, attend(pools), tk.attention(q, k, v)


def _measure(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, formats: tuple[str, str], peers: dict) -> Row:
    attend, pools, result, expected = _write_and_attend(q, k, v, formats)
    (batch, length, _, dim), nbytes = k.shape, sum(pool.nbytes for pool in pools)
    group = cache_group(formats, dim)
    require_close(f"paged_attention ({group})", result, expected, TOLERANCE)
    sets = [[pool.clone() for pool in pools] for _ in range(copies_for(nbytes))]
    times, host = {OURS: device_us(attend, sets), **peers}, {OURS: host_us(lambda: attend(pools))}
    return Row("paged_attention", group, f"{batch}×{length}, {HEADS}/{KV_HEADS}×{dim}", times, host, nbytes)
