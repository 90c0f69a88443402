"""A forward and a backward pass through a frozen model, as in fine-tuning with adapters, beside the dense model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowbit import nn
from lowbit.bench.decode import model_files, prompt_of
from lowbit.bench.results import OURS, Options, Row, counted
from lowbit.bench.timing import require_near, wall_us

DEVICE = "cuda"
TOKENS = (2048,)
TOLERANCE = 0.25  # of the gradient's norm. Two passes in bfloat16 that round in another order drift apart.


def run(options: Options) -> Iterator[Row]:
    for name, path in model_files(options):
        model = nn.from_gguf(path, device=DEVICE, dtype=torch.bfloat16)
        batches = [prompt_of(model, 1, tokens)["input_ids"] for tokens in options.rows or TOKENS]
        steps = [training_step(model, ids) for ids in batches]
        packed = [(step(), wall_us(step, 1)) for step in steps]
        nn.dequantize_model(model)
        for ids, step, (gradient, our_us) in zip(batches, steps, packed):
            require_near("training", gradient, step(), TOLERANCE)
            yield Row("training", counted(ids.numel(), "token"), name, {OURS: our_us, "dense": wall_us(step, 1)})


def training_step(model: Any, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that gives the gradient of the embeddings."""
    embeddings = model.requires_grad_(False).get_input_embeddings()

    def step() -> torch.Tensor:
        embedded: list[torch.Tensor] = []
        with embeddings.register_forward_hook(lambda _, __, output: embedded.append(output.requires_grad_())):
            return torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, embedded)[0].float()

    return step
