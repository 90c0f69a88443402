"""`generate` with a long `PackedCache`, beside llama.cpp with the same types of cache.

On both sides one prompt is read and then copied, so that each sequence has keys and values of its own.
"""

import copy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lowbit import nn
from lowbit.bench import peer_llama_cpp
from lowbit.bench.decode import model_files
from lowbit.bench.results import OURS, Options, Row, WrongResult
from lowbit.bench.targets import CACHE_FORMATS, cache_group

DEVICE = "cuda"
BATCH, PROMPT, NEW_TOKENS, ROUNDS = 16, 8192, 128, 2
CASES = [cache_group(formats) for formats in CACHE_FORMATS]


def run(options: Options) -> Iterator[Row]:
    pairs = [formats for formats in CACHE_FORMATS if not options.groups or cache_group(formats) in options.groups]
    for name, path in model_files(options):
        yield from _measure(name, path, pairs, options.llama_cpp)


def _measure(name: str, path: Path, pairs: list[tuple[str, str]], peer: Path | None) -> Iterator[Row]:
    model = nn.from_gguf(path, device=DEVICE, dtype=torch.bfloat16)
    times = {formats: {OURS: step_us(model, formats)} for formats in pairs}
    del model
    torch.cuda.empty_cache()
    for formats, each in times.items():
        if peer is not None:
            each[peer_llama_cpp.NAME] = peer_llama_cpp.long_step_us(peer, path, BATCH, PROMPT, NEW_TOKENS, formats)
        yield Row("long_context", cache_group(formats), f"{name}, {BATCH}×{PROMPT}", each)


def step_us(model: Any, formats: tuple[str, str]) -> float:
    """A whole call over its tokens, so capturing the graph and growing the cache count too."""
    ids, prompt = (
        torch.randint(model.config.vocab_size, (1, PROMPT), device=DEVICE),
        nn.PackedCache(model.config, *formats),
    )
    ids = _generate(model, ids, prompt, 1).repeat(BATCH, 1)
    times = []
    for new_tokens in (3, *[NEW_TOKENS] * ROUNDS):  # the first call compiles
        cache = copy.deepcopy(prompt)
        cache.batch_repeat_interleave(BATCH)
        ids.cpu()  # waits for the copies
        start = time.perf_counter()
        result = _generate(model, ids, cache, new_tokens).cpu()
        times.append((time.perf_counter() - start) / new_tokens)
        if not (result == result[0]).all():
            raise WrongResult(f"copies of one prompt gave different tokens with a cache of {cache_group(formats)}.")
    return min(times[1:]) * 1e6


def _generate(model: Any, ids: torch.Tensor, cache: Any, new_tokens: int) -> torch.Tensor:
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens, "eos_token_id": None}
    return model.generate(ids, past_key_values=cache, **options)
