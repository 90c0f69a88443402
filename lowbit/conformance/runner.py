"""Runs a case on backends, in this process."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from lowbit.conformance.backends import Backend, Unsupported, as_backend, load_backend
from lowbit.conformance.calls import BrokenContract, PlacedCall, replay_as_graph
from lowbit.conformance.case import Case, Recipe
from lowbit.conformance.op import Expected
from lowbit.conformance.ops import OPS
from lowbit.conformance.oracle import limit_compiled
from lowbit.conformance.plugins import Additions, describe_error
from lowbit.conformance.tiling import call_tiled
from lowbit.conformance.verdict import Failure, Verdict, judge

Alternatives = Sequence[tuple[Expected, ...]]

MOST_COMPILED = 256  # programs; a worker then stays near 1 GB

RAISES = "a valid call does not raise"
CRASHES = "a valid call does not crash"
HANGS = "a valid call returns"
POISONS = "a valid call leaves the device working"
UNCAPTURABLE = "a call can be captured in a CUDA graph"
STALE_GRAPH = "a CUDA graph replays on new inputs"


@dataclass(frozen=True)
class Outcome:
    """One case on one backend.

    Attributes:
        elements, error: Those of its Verdict.
        reason: Why it was skipped.
        shrunk: The smallest call found that breaks the same rule, whose values `failure` then describes.
        replay: The command that runs that call again.
    """

    op: str
    format: str
    label: str
    dtype: str
    call: str
    backend: str = ""
    how: str = ""
    status: Literal["passed", "failed", "skipped"] = "skipped"
    elements: int = 0
    error: float = 0.0
    failure: Failure | None = None
    reason: str | None = None
    shrunk: str | None = None
    replay: str | None = None


class BackendInfo(NamedTuple):
    """What another process may know of a backend without importing it."""

    name: str
    how: str
    on_gpu: bool
    ops: tuple[str, ...]


class Checker:
    """Holds the backends and one case, so that a worker can be asked for one call at a time."""

    def __init__(self, backends: Sequence[Any], additions: Additions | None = None) -> None:
        self._additions = additions
        if additions:
            additions.install()
        self._backends = [
            load_backend(given) if isinstance(given, str) else as_backend(getattr(given, "__name__", "kernels"), given)
            for given in backends
        ]

    def describe(self) -> list[BackendInfo]:
        return [BackendInfo(backend.name, backend.how, backend.on_gpu, backend.ops) for backend in self._backends]

    def prepare(self, recipe: Recipe) -> Outcome:
        """Make the case and its expectation. Gives the part of an outcome that all backends share."""
        if self._additions:
            self._additions.require(recipe.format)
        self._case = recipe()
        wanted = any(backend.supports(self._case) for backend in self._backends)
        self._alternatives = expectation(self._case) if wanted else ()
        return _about(self._case)

    def attempt(self, backend: int) -> Outcome:
        return attempt(self._case, self._backends[backend], self._alternatives)


def check(case: Case, backends: Sequence[Backend]) -> list[Outcome]:
    alternatives = expectation(case)
    return [attempt(case, backend, alternatives) for backend in backends]


def expectation(case: Case) -> Alternatives:
    limit_compiled(MOST_COMPILED)
    with np.errstate(all="ignore"):
        return OPS[case.op].expect(**case.arguments)


def attempt(case: Case, backend: Backend, alternatives: Alternatives) -> Outcome:
    about = replace(_about(case), backend=backend.name, how=backend.how, reason=backend.reason_to_skip(case))
    if about.reason is not None:
        return about
    try:
        # A kernel in NumPy would warn of every NaN that it is given.
        with np.errstate(all="ignore"), backend.choosing_kernels(case):
            verdict = _verdict(case, backend, alternatives)
    except Unsupported as error:
        return replace(about, reason=str(error) or "unsupported")
    except BrokenContract as broken:
        verdict = Verdict(broken.failure)
    except (Exception, SystemExit) as error:
        if case.tiling and isinstance(error, torch.OutOfMemoryError):
            return replace(about, reason="the GPU has too little free memory")
        verdict = Verdict(Failure(RAISES if backend.device_works() else POISONS, describe_error(error)))
    status: Literal["passed", "failed"] = "failed" if verdict.failure else "passed"
    return replace(about, status=status, elements=verdict.elements, error=verdict.error, failure=verdict.failure)


def _verdict(case: Case, backend: Backend, alternatives: Alternatives) -> Verdict:
    op, function = OPS[case.op], getattr(backend.module, case.op)

    def judged(result: Any) -> Verdict:
        return judge(op.observe(result, case.arguments), alternatives)

    if case.tiling and backend.device:
        extremes = map(judged, call_tiled(function, case, backend.device))
        return max(extremes, key=lambda verdict: (verdict.failure is not None, verdict.error))
    verdict = judged(backend.call(case))
    if verdict.failure or not (case.graph and backend.graphs and backend.device == "cuda"):
        return verdict
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as it is for an empty input
            replayed = replay_as_graph(PlacedCall(function, case, "cuda"))
    except RuntimeError as error:
        return Verdict(Failure(UNCAPTURABLE, describe_error(error.__context__ or error)))
    failure = judged(replayed).failure
    return verdict if failure is None else replace(verdict, failure=Failure(STALE_GRAPH, failure.detail))


def _about(case: Case) -> Outcome:
    return Outcome(case.op, case.format, case.label, case.dtype, str(case))
