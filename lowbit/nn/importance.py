"""Learns from text which columns of a model's weights matter."""

import contextlib
import functools
from typing import Any

from torch import Tensor, nn

from lowbit.nn.surgery import is_conv1d
from lowbit.nn.text import check_language_model, logits_of, windows_of


def collect_importance(
    model: Any, text: str | Tensor, *, tokenizer: Any = None, context: int = 512
) -> dict[str, Tensor]:
    """The mean square of each input column of each linear layer, for `quantize_model`. `text` is as in `compare`."""
    check_language_model("collect_importance", "model", model)
    squares: dict[str, Tensor] = {}
    rows: dict[str, int] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].reshape(-1, inputs[0].shape[-1])
        squares[name] = squares.get(name, 0) + x.float().square().sum(0)
        rows[name] = rows.get(name, 0) + len(x)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) or is_conv1d(layer):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(record, name)))
        for window in windows_of("collect_importance", model, text, tokenizer, context):
            logits_of("collect_importance", model, window)
    return {name: total.cpu() / rows[name] for name, total in squares.items() if rows[name]}
