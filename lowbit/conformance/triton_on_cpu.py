"""Lets a user's ordinary `kernel[grid](...)` run on CPU tensors, in the interpreter that lowbit's own kernels use."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch


class NeedsGpu(Exception):
    """The kernel uses something that Triton's interpreter lacks."""


@contextlib.contextmanager
def interpreted_launches() -> Iterator[None]:
    """Within this, launches are interpreted, and an autotuned kernel takes its first configuration."""
    triton = sys.modules.get("triton")
    if triton is None:
        yield
        return
    with (
        mock.patch.object(triton.JITFunction, "run", _launch),
        mock.patch.object(triton.runtime.Autotuner, "run", _tuned),
    ):
        yield


def _launch(kernel: Any, *positional: Any, grid: Any, warmup: bool = False, **named: Any) -> None:
    from lowbit.triton_kernels.launch import launch

    bound = kernel.signature.bind(*positional, **{name: named[name] for name in kernel.arg_names if name in named})
    bound.apply_defaults()
    if warmup:
        return
    try:
        grid = grid(named | bound.arguments) if callable(grid) else grid
        launch(kernel, tuple(map(int, grid)), torch.device("cpu"), *bound.arguments.values())
    except NotImplementedError as error:
        raise NeedsGpu(f"Triton's interpreter cannot run it, so it needs a GPU: {error}") from None


def _tuned(tuner: Any, *positional: Any, **named: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, positional))
    tuner.best_config = config = tuner.prune_configs(named)[0]
    if config.pre_hook is not None:
        config.pre_hook(tuner.nargs | named | config.all_kwargs())
    tuner.fn.run(*positional, **named, **config.all_kwargs())
