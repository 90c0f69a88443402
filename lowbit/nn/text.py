"""Runs a causal language model over text, a window of tokens at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.arrays import describe
from lowbit.nn.pretrained import load_tokenizer

CHARACTERS_PER_TOKEN = 32  # more than any language has on average
_TOO_LONG = "sequence-length-is-longer-than-the-specified-maximum"


def check_language_model(caller: str, name: str, model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TypeError(f"{caller}: {name} is {describe(model)}, but must be a transformers causal language model.")


def context_of(model: Any) -> int:
    """The usual length of a window, if the model takes it."""
    return min(512, getattr(model.config.get_text_config(), "max_position_embeddings", None) or 512)


def windows_of(caller: str, model: Any, text: str | Tensor, tokenizer: Any, context: int) -> list[Tensor]:
    """Token ids, in runs of 2 to `context`. If the text starts with BOS, so does each run: many models need it."""
    if not isinstance(context, int) or context < 2:
        raise ValueError(f"{caller}: context is {context!r}, but must be an integer of at least 2.")
    if isinstance(text, str) and tokenizer is None:
        tokenizer = tokenizer_of(caller, model)
    bos = getattr(model.config.get_text_config() if tokenizer is None else tokenizer, "bos_token_id", None)
    if isinstance(text, str):
        text = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    if not isinstance(text, Tensor) or text.dtype not in (torch.int32, torch.int64) or text.ndim not in (1, 2):
        raise TypeError(f"{caller}: text is {describe(text)}, but must be a string, or token ids with one or two axes.")
    ids = torch.atleast_2d(text).to("cpu", torch.int64, copy=True)
    if not len(ids) or ids.shape[1] < 2:
        raise ValueError(f"{caller}: text has {ids.numel()} tokens, but needs at least 2 in a row.")
    return [window for row in ids for window in _split(row, context, bos) if len(window) > 1]


def _split(row: Tensor, context: int, bos: int | None) -> list[Tensor]:
    if bos is None or row[0] != bos:
        return list(row.split(context))
    text = row[2:] if row[1] == bos else row[1:]  # a rendered chat has a BOS before the tokenizer adds one
    return [torch.cat([row[:1], run]) for run in text.split(context - 1)]


@torch.no_grad()
def logits_of(caller: str, model: Any, window: Tensor) -> Tensor:
    check_ids(caller, model, window)
    with in_eval(model):
        return model(window[None].to(model.device), use_cache=False).logits[0]


def check_ids(caller: str, model: Any, window: Tensor) -> None:
    vocabulary = model.config.get_text_config().vocab_size
    if window.min() < 0 or window.max() >= vocabulary:
        raise ValueError(f"{caller}: text has ids outside the model's vocabulary of {vocabulary}.")


@contextlib.contextmanager
def in_eval(model: nn.Module) -> Iterator[None]:
    """Each module is left in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def tokenizer_of(caller: str, model: Any) -> Any:
    source = model.config.name_or_path
    if not source:
        raise ValueError(f"{caller}: the model was not loaded from anywhere, so pass tokenizer= or token ids.")
    tokenizer = load_tokenizer(source)
    tokenizer.deprecation_warnings[_TOO_LONG] = True  # the text is cut into windows afterwards
    return tokenizer
