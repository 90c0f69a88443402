"""Runs a language model over text: to compare it with another, or to learn which of its columns matter."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.arrays import describe
from lowbit.nn.layers import Linear
from lowbit.nn.loading import load_tokenizer

_SCORED_AT_ONCE = 64  # positions, each a vocabulary's worth of float64


@dataclass(frozen=True)
class Comparison:
    """Over every token that has one before it in its window.

    Attributes:
        kl_divergence: The mean of KL(baseline ‖ model), in nats.
        top1_agreement: How often the two models' most likely tokens are the same.
    """

    kl_divergence: float
    max_kl_divergence: float
    perplexity: float
    baseline_perplexity: float
    top1_agreement: float
    tokens: int


def compare(model: Any, baseline: Any, text: str | Tensor, *, tokenizer: Any = None, context: int = 512) -> Comparison:
    """Scores two causal language models, which may be on different devices, on windows of `context` tokens.

    `text` is a string, or token ids `[tokens]` or `[batch, tokens]`. A string goes through `tokenizer`, which by
    default is loaded from where `model` came from.
    """
    scores: list[Tensor] = []
    with _evaluating(model), _evaluating(baseline):
        for window in _windows("compare", model, text, tokenizer, context):
            ours, theirs = (_logits(each, window)[:-1].cpu() for each in (model, baseline))
            if ours.shape != theirs.shape:
                raise ValueError(f"compare: model has {ours.shape[1]} logits, but baseline has {theirs.shape[1]}.")
            scores += map(_score, *(part.split(_SCORED_AT_ONCE) for part in (ours, theirs, window[1:])))
    divergence, loss, baseline_loss, agreement = torch.cat(scores, dim=1)
    return Comparison(
        kl_divergence=divergence.mean().item(),
        max_kl_divergence=divergence.max().item(),
        perplexity=loss.mean().exp().item(),
        baseline_perplexity=baseline_loss.mean().exp().item(),
        top1_agreement=agreement.mean().item(),
        tokens=len(divergence),
    )


def collect_importance(
    model: Any, text: str | Tensor, *, tokenizer: Any = None, context: int = 512
) -> dict[str, Tensor]:
    """The mean square of each input column of each linear layer, for `quantize_model`. `text` is as in `compare`."""
    squares: dict[str, Tensor] = {}
    rows: dict[str, int] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].reshape(-1, inputs[0].shape[-1])
        squares[name] = squares.get(name, 0) + x.float().square().sum(0)
        rows[name] = rows.get(name, 0) + len(x)

    with _evaluating(model), contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | Linear):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(record, name)))
        for window in _windows("collect_importance", model, text, tokenizer, context):
            _logits(model, window)
    return {name: total.cpu() / rows[name] for name, total in squares.items() if rows[name]}


def _score(ours: Tensor, theirs: Tensor, targets: Tensor) -> Tensor:
    log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    divergence = (log_p.exp() * (log_p - log_q)).masked_fill(log_p.isneginf(), 0).sum(-1)
    losses = (-log.gather(1, targets[:, None])[:, 0] for log in (log_q, log_p))
    return torch.stack([divergence, *losses, (ours.argmax(-1) == theirs.argmax(-1)).double()])


def _logits(model: Any, window: Tensor) -> Tensor:
    return model(window[None].to(model.device), use_cache=False).logits[0]


def _windows(caller: str, model: Any, text: str | Tensor, tokenizer: Any, length: int) -> list[Tensor]:
    if not isinstance(length, int) or length < 2:
        raise ValueError(f"{caller}: context is {length!r}, but must be an integer of at least 2.")
    if isinstance(text, str):
        tokenizer = _tokenizer_of(caller, model) if tokenizer is None else tokenizer
        text = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    if not isinstance(text, Tensor) or text.dtype not in (torch.int32, torch.int64) or text.ndim not in (1, 2):
        raise TypeError(f"{caller}: text is {describe(text)}, but must be a string, or token ids with one or two axes.")
    ids, vocabulary = torch.atleast_2d(text).long().cpu(), model.config.vocab_size
    if not len(ids) or ids.shape[1] < 2:
        raise ValueError(f"{caller}: text has {ids.numel()} tokens, but needs at least 2 in a row.")
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(f"{caller}: text has ids outside the model's vocabulary of {vocabulary}.")
    return [window for row in ids for window in row.split(length) if len(window) > 1]


def _tokenizer_of(caller: str, model: Any) -> Any:
    from transformers import AutoTokenizer

    source = model.config.name_or_path
    if not source:
        raise ValueError(f"{caller}: the model was not loaded from anywhere, so pass tokenizer= or token ids.")
    return load_tokenizer(source) if Path(source).is_file() else AutoTokenizer.from_pretrained(source)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
