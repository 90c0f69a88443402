"""Fills Triton's disk cache from several processes, none of which touches the GPU."""

import functools
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.launch import Card, compile_only

MOST_WORKERS = 16

Calls = Sequence[functools.partial[Any]]


def compile_ahead(gpu: Card, batches: Sequence[Calls]) -> None:
    """Compile what these calls on meta tensors would launch. Calls that may share a kernel belong in one batch."""
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:  # CUDA does not survive a fork
        list(pool.map(functools.partial(_compile, gpu), batches))


def _compile(gpu: Card, calls: Calls) -> None:
    with compile_only(gpu):
        for call in calls:
            call.func(
                *map(empty_on_cpu, call.args), **{name: empty_on_cpu(value) for name, value in call.keywords.items()}
            )


def empty_on_cpu(value: Any) -> Any:
    """In place of a meta tensor. The memory is never touched, so it costs nothing."""
    if isinstance(value, QuantizedTensor):
        return value.map(empty_on_cpu)
    return torch.empty_like(value, device="cpu") if isinstance(value, torch.Tensor) else value
