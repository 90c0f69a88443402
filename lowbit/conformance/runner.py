"""Runs a case on backends, in this process."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from lowbit.conformance.backends import Backend, Unsupported, as_backend, load_backend
from lowbit.conformance.calls import BrokenContract, PlacedCall, replay_as_graph
from lowbit.conformance.case import Case, arrays_in
from lowbit.conformance.op import Expected
from lowbit.conformance.ops import OPS
from lowbit.conformance.oracle import limit_compiled
from lowbit.conformance.plugins import Additions, describe_error
from lowbit.conformance.tiling import call_tiled
from lowbit.conformance.triton_on_cpu import NeedsGpu
from lowbit.conformance.verdict import VALUE_RULES, ErrorMap, Failure, judge

Outputs = tuple[np.ndarray, ...]
Alternatives = Sequence[tuple[Expected, ...]]

MOST_COMPILED = 256  # programs; a worker then stays near 1 GB

RAISES = "a valid call does not raise"
CRASHES = "a valid call does not crash"
HANGS = "a valid call returns"
POISONS = "a valid call leaves the device working"
UNREPEATABLE = "the same call gives the same bits"
UNCAPTURABLE = "a call can be captured in a CUDA graph"
STALE_GRAPH = "a CUDA graph replays on new inputs"


@dataclass(frozen=True)
class Outcome:
    """One case on one backend.

    Attributes:
        elements, error: Those of its Verdict.
        reason: Why it was skipped.
        refused: Whether that was because the kernel raised `Unsupported`.
        shrunk: In the plainest of the failures that share a `fault`: the smallest call found that fails likewise.
            `failure` and `values` then describe that call's result.
        replay: The command that runs that call again.
        clues: What the failures have in common.
        errors: Where the result is wrong before shrinking.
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
    refused: bool = False
    clues: tuple[str, ...] = ()
    values: str | None = None
    errors: ErrorMap | None = None

    @property
    def fault(self) -> tuple[str, str, str] | None:
        """Equal for failures that are likely to have one cause. One bug breaks any of the rules on values."""
        if self.failure is None:
            return None
        return self.op, self.backend, "values" if self.failure.rule in VALUE_RULES else self.failure.rule

    @property
    def is_evidence(self) -> bool:
        return bool(self.elements or self.failure)


class Called(NamedTuple):
    """A call before it is judged. Each of `results` has outputs, and the rule that they break if they are wrong."""

    outcome: Outcome
    results: Sequence[tuple[Outputs, str | None]] = ()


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

    def prepare(self, format: str, make: Callable[[], Case]) -> Outcome:
        """Makes the case. Gives the part of an outcome that all backends share."""
        if self._additions:
            self._additions.require(format)
        self._case = make()
        self._expectation = functools.cache(functools.partial(expectation, self._case))
        return _about(self._case)

    def call(self, backend: int) -> None:
        self._called = call(self._case, self._backends[backend])

    def conclude(self) -> Outcome:
        """Apart from `call`, so that the timeout is for the kernel alone. A refused case needs no reference."""
        return conclude(self._called, self._expectation() if self._called.results else ())

    def outputs(self) -> Outputs:
        return self._called.results[0][0] if self._called.results else ()


def check(case: Case, backends: Sequence[Backend]) -> list[Outcome]:
    alternatives = expectation(case)
    return [attempt(case, backend, alternatives) for backend in backends]


def attempt(case: Case, backend: Backend, alternatives: Alternatives) -> Outcome:
    return conclude(call(case, backend), alternatives)


def expectation(case: Case) -> Alternatives:
    limit_compiled(MOST_COMPILED)
    with np.errstate(all="ignore"):
        return OPS[case.op].expect(**case.arguments)


def call(case: Case, backend: Backend) -> Called:
    about = replace(_about(case), backend=backend.name, how=backend.how, reason=backend.reason_to_skip(case))
    if about.reason is not None:
        return Called(about)
    try:
        # A kernel in NumPy would warn of every NaN that it is given.
        with np.errstate(all="ignore"), backend.choosing_kernels(case):
            return _called(backend.fitted(case), backend, about)
    except (Unsupported, NeedsGpu) as error:
        return Called(replace(about, reason=str(error) or "unsupported", refused=isinstance(error, Unsupported)))
    except BrokenContract as broken:
        failure = broken.failure
    except (Exception, SystemExit) as error:
        if case.tiling and isinstance(error, torch.OutOfMemoryError):
            return Called(replace(about, reason="the GPU has too little free memory"))
        failure = Failure(RAISES if backend.device_works() else POISONS, describe_error(error))
    return Called(replace(about, status="failed", failure=failure))


def conclude(called: Called, alternatives: Alternatives) -> Outcome:
    """Wrong values come before any other failure: an output that is never written also differs on a repeat."""
    outcome = called.outcome
    for outputs, rule in called.results:
        verdict = judge(outputs, alternatives)
        outcome = replace(outcome, elements=verdict.elements, error=max(outcome.error, verdict.error))
        if failure := verdict.failure:
            return replace(outcome, status="failed", failure=Failure(rule or failure.rule, failure.detail))
    return outcome


def _called(case: Case, backend: Backend, about: Outcome) -> Called:
    function, outcome = getattr(backend.module, case.op), replace(about, status="passed")

    def observed(result: Any) -> Outputs:
        return OPS[case.op].observe(result, case.arguments)

    if case.tiling and backend.device:
        return Called(outcome, [(observed(extreme), None) for extreme in call_tiled(function, case, backend.device)])
    result = backend.call(case)
    results: list[tuple[Outputs, str | None]] = [(observed(result), None)]
    # Unguarded, since filling an allocation would hide a race between the kernels on either side of it.
    if (case.repeat or backend.on_gpu) and _bytes(result) != _bytes(backend.call(case, guarded=False)):
        outcome = replace(about, status="failed", failure=Failure(UNREPEATABLE, "a second call gave another result"))
    elif case.graph and backend.graphs and backend.device == "cuda":
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as it is for an empty input
                results.append((observed(replay_as_graph(PlacedCall(function, case, "cuda"))), STALE_GRAPH))
        except RuntimeError as error:
            raise BrokenContract(UNCAPTURABLE, describe_error(error.__context__ or error)) from None
    return Called(outcome, results)


def _bytes(result: Any) -> list[bytes]:
    return [array.tobytes() for array in arrays_in(result)]


def _about(case: Case) -> Outcome:
    return Outcome(case.op, case.format, case.label, case.dtype, str(case))
