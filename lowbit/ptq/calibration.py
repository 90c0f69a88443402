"""Measures on text how errors in each matrix reach the model's predictions. papers/calibration.md derives it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.nn.text import check_ids, check_language_model, windows_of
from lowbit.ptq.blocks import Blockwise, chosen_device
from lowbit.ptq.matrices import uses_of
from lowbit.ptq.progress import Track, untracked
from lowbit.ptq.recording import Recorder, Statistics, recording

KEPT_BYTES = 2**31  # of moments. An 8B model's take 39 GB, and its card computes them again in seconds.


class Calibration:
    """Iterating over it gives each matrix's name and `Statistics`, from the last block to the first.

    That runs the dense model forward and backward, a block at a time. A small model's statistics are kept on the host
    for the next iteration. `dict(calibration)` keeps any model's.

    Args:
        model: A dense causal language model, usually on the host. It is left as it was.
        text: A string or token ids. It, `tokenizer` and `context` are as in `lowbit.nn.compare`.
        device: Where the blocks run. By default the GPU, if there is one.
        track: Shows progress, as `rich.progress.track` does.
    """

    def __init__(
        self,
        model: Any,
        text: str | Tensor,
        *,
        tokenizer: Any = None,
        context: int = 512,
        device: torch.device | str | None = None,
        track: Track = untracked,
    ) -> None:
        check_language_model("Calibration", "model", model)
        self.windows = windows_of("Calibration", model, text, tokenizer, context)
        check_ids("Calibration", model, torch.cat(self.windows))
        self.model, self.device, self._track = model, chosen_device(device), track
        self._kept: dict[str, Statistics] | None = None

    def __iter__(self) -> Iterator[tuple[str, Statistics]]:
        if self._kept is not None:
            yield from self._kept.items()
            return
        weights = [uses[0].weight for uses in uses_of(self.model).values()]
        is_small = sum(4 * w.numel() // w.shape[-2] * w.shape[-1] for w in weights) <= KEPT_BYTES
        kept = {}
        for name, statistics in _sweep(Blockwise(self.model, self.device), self.windows, self._track):
            if not statistics.moments.isfinite().all():
                raise ValueError(f"Calibration: the model gives NaNs or Infs, which reach {name}.")
            if is_small:
                kept[name] = statistics.to("cpu")
            yield name, kept.get(name, statistics)
        self._kept = kept if is_small else None


def _sweep(runner: Blockwise, windows: Sequence[Tensor], track: Track) -> Iterator[tuple[str, Statistics]]:
    """It yields only while the model is as the caller left it."""
    uses, tokens = uses_of(runner.model), sum(map(len, windows))

    def recorders_in(modules: Any) -> dict[str, Recorder]:
        return {name: Recorder(own, runner.device) for name, own in uses.items() if own[0].module in modules}

    def results(recorders: dict[str, Recorder]) -> Iterator[tuple[str, Statistics]]:
        return ((name, each.statistics(tokens)) for name, each in recorders.items() if each.rows.any())

    outer = recorders_in(set(runner.model.modules()) - set(runner.blocks.modules()))
    with runner.resident(), recording(list(outer.values())), _fast_gradients():
        first, calls = map(list, zip(*map(runner.enter, windows)))
        hidden, inputs = first, []
        for index in track(range(len(runner.blocks)), "Running the dense model"):
            inputs.append([states.detach().to("cpu", torch.bfloat16) for states in hidden])
            hidden = runner.through(index, hidden, calls)
        random = torch.Generator().manual_seed(0)  # on the host, so that every device draws the same labels
        gradients = [_sampled_gradient(runner, *pair, random) for pair in zip(windows, hidden)]
        del hidden

    # Gemma 4 also gives each block an input of its own, which depends on matrices outside the blocks.
    side_inputs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in windows]
    for index, block in reversed(list(enumerate(runner.blocks))):
        recorders = recorders_in(set(block.modules()))
        with runner.loaded(block), recording(list(recorders.values())), _fast_gradients():
            for at, stored in enumerate(inputs.pop()):
                states, call = stored.to(runner.device).float().requires_grad_(), calls[at][index]
                wanted = states, *call.differentiable
                gradients[at], *others = torch.autograd.grad(
                    call.run(block, states), wanted, gradients[at], materialize_grads=True
                )
                side_inputs[at] += zip(call.differentiable, others)
        yield from results(recorders)

    with _fast_gradients():
        for states, gradient, sides in zip(first, gradients, side_inputs):
            ends, their_gradients = zip((states, gradient), *sides)
            torch.autograd.backward(ends, their_gradients)
    yield from results(outer)


def _sampled_gradient(runner: Blockwise, window: Tensor, hidden: Tensor, random: torch.Generator) -> Tensor:
    """Of the loss on labels drawn from the model itself. Its square estimates the Fisher information."""
    logits = runner.leave(window, hidden.requires_grad_())
    errors = logits.detach().softmax(-1)
    if not errors.isfinite().all():
        raise ValueError("Calibration: the model's logits hold NaNs or Infs.")
    draws = torch.rand(len(errors), 1, generator=random).to(errors.device)
    labels = torch.searchsorted(errors.cumsum(-1), draws).clamp(max=errors.shape[1] - 1)
    errors.scatter_add_(1, labels, -torch.ones_like(draws))
    return torch.autograd.grad(logits, hidden, errors)[0]


@contextlib.contextmanager
def _fast_gradients() -> Iterator[None]:
    """TF32 is precise enough for statistics, and several times faster."""
    precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = precision
