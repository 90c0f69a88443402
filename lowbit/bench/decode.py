"""`generate` on a GGUF file, beside llama.cpp."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lowbit import nn
from lowbit.bench import peer_llama_cpp
from lowbit.bench.made_up_models import MODELS, model_file
from lowbit.bench.results import OURS, Options, Row, WrongResult
from lowbit.bench.timing import wall_us

DEVICE = "cuda"
BATCHES, PROMPTS = (1, 16, 64), (512, 4096)
LARGEST_BATCH = 128  # other suites take thousands of rows, and no card holds a cache for that many sequences
PROMPT, NEW_TOKENS, ROUNDS = 32, 128, 2
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9}
CHECKED_STEPS, MARGIN = 32, 1.5


def run(options: Options) -> Iterator[Row]:
    batches = [rows for rows in options.rows or BATCHES if rows <= LARGEST_BATCH]
    prompts = [rows for rows in options.rows or PROMPTS if rows > LARGEST_BATCH]
    for name, path in model_files(options):
        yield from _measure(name, path, batches, prompts, options.llama_cpp)


def model_files(options: Options) -> Iterator[tuple[str, Path]]:
    """Each model's name and its GGUF file. That of a made-up one lasts until the next."""
    for name in options.models or list(MODELS)[:1]:
        with model_file(name, DEVICE) as path:
            yield Path(name).name, path


def _measure(name: str, path: Path, batches: Sequence[int], prompts: Sequence[int], peer: Path | None) -> list[Row]:
    model = nn.from_gguf(path, device=DEVICE, dtype=torch.bfloat16)
    memory = {OURS: sum(parameter.nbytes for parameter in model.parameters())}
    _check(model)
    times = {f"step, batch {batch}": {OURS: _step_us(model, batch)} for batch in batches}
    if 1 in batches:
        times["step, batch 1, sampling"] = {OURS: _step_us(model, 1, **SAMPLING)}
    times |= {f"prompt of {length}": {OURS: _call_us(model, 1, length, 1)} for length in prompts}
    del model
    torch.cuda.empty_cache()
    if peer is not None and batches:
        for batch, us in peer_llama_cpp.step_us(peer, path, batches, PROMPT, NEW_TOKENS).items():
            times[f"step, batch {batch}"][peer_llama_cpp.NAME] = us
    if peer is not None and prompts:
        for length, us in peer_llama_cpp.prefill_us(peer, path, prompts).items():
            times[f"prompt of {length}"][peer_llama_cpp.NAME] = us
    return [Row("decode", case, name, each, weight_bytes=memory) for case, each in times.items()]


def prompt_of(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def _check(model: Any) -> None:
    """`generate` may be no further from float32 than the unfused forward pass, which only rounds in another order."""
    details = {"return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**prompt_of(model, 1, PROMPT), max_new_tokens=CHECKED_STEPS, eos_token_id=None, **details)
    unfused, exact = (
        model.to(dtype)(result.sequences[:, :-1], logits_to_keep=CHECKED_STEPS).logits[0].float()
        for dtype in (torch.bfloat16, torch.float32)
    )
    model.to(torch.bfloat16)
    error, rounding = ((each - exact).norm() / exact.norm() for each in (torch.cat(result.logits), unfused))
    if not error <= MARGIN * rounding:
        raise WrongResult(f"generate's logits are off by {error:.2g} of their norm, and forward's by {rounding:.2g}.")


def _step_us(model: Any, batch: int, **options: Any) -> float:
    """Less the prompt, as llama.cpp counts. Unlike its figure, this includes choosing the tokens."""
    whole, prompt = (_call_us(model, batch, PROMPT, tokens, **options) for tokens in (1 + NEW_TOKENS, 1))
    return (whole - prompt) / NEW_TOKENS


def _call_us(model: Any, batch: int, length: int, new_tokens: int, **options: Any) -> float:
    options |= prompt_of(model, batch, length) | {"max_new_tokens": new_tokens, "eos_token_id": None}
    return wall_us(lambda: model.generate(**options), 1, ROUNDS)
