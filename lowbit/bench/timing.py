"""The methods behind every CUDA figure."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lowbit.arrays import cdiv
from lowbit.bench.results import WrongResult

T = TypeVar("T")

COLD_BYTES = 256 << 20  # five times an H100's L2 cache
MOST_COPIES = 1024
REPLAYS, WARM_UP_REPLAYS = 15, 2


def copies_for(nbytes: int) -> int:
    """How many distinct inputs a rotation needs so that none is served from the L2 cache."""
    return min(MOST_COPIES, max(2, cdiv(COLD_BYTES, nbytes)))


def device_us(call: Callable[[T], Any], inputs: Sequence[T], calls: int = 24) -> float:
    """Median microseconds per call, over replays of a CUDA graph that goes through `inputs` a whole number of times."""
    calls += -calls % len(inputs)
    call(inputs[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, which collects garbage and empties the allocator's cache first and so takes far longer.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for i in range(calls):
            call(inputs[i % len(inputs)])
        graph.capture_end()
    times = []
    for _ in range(WARM_UP_REPLAYS + REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times[WARM_UP_REPLAYS:])


def host_us(call: Callable[[], Any], calls: int = 20) -> float:
    """Median microseconds that the host spends on an eager call, in bursts too short to fill the launch queue."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    torch.cuda.synchronize()
    return statistics.median(times)


def wall_us(
    call: Callable[[], Any], calls: int = 30, rounds: int = 3, wait: Callable[[Any], Any] | None = None
) -> float:
    """Microseconds per call on the host's clock, until the GPU is done. The fastest round counts, after one call."""
    times = []
    for count in (1, *[calls] * rounds):
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        if wait is not None:
            wait(result)
        elif torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count * 1e6)
    return min(times[1:])


def require_near(name: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """For two results that both round on the way. Their difference is at most `tolerance` of the expected norm."""
    if not (error := (result.float() - expected).norm() / expected.float().norm()) <= tolerance:
        raise WrongResult(f"{name} gave a wrong result: it is off by {error:.2g} of its norm.")


def require_close(name: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Refuse to time a wrong result. No element may be off by more than `tolerance` times the expected RMS."""
    expected = expected.float()
    worst, allowed = (result.float() - expected).abs().max().item(), tolerance * expected.square().mean().sqrt().item()
    if not worst <= allowed:
        raise WrongResult(
            f"{name} gave a wrong result: an element is off by {worst:.3g}, and {allowed:.3g} is allowed."
        )
