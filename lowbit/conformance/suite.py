"""Runs cases in workers, and turns a failure into a small saved case."""

import functools
import itertools
import queue
import shlex
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lowbit.conformance.backends import BACKENDS
from lowbit.conformance.case import Case, Recipe
from lowbit.conformance.oracle import QUICK_XLA_FLAGS, limit_compiled
from lowbit.conformance.plugins import Additions
from lowbit.conformance.replay_file import save_failure
from lowbit.conformance.runner import CRASHES, HANGS, POISONS, UNCAPTURABLE, BackendInfo, Checker, Outcome
from lowbit.conformance.schedule import Schedule
from lowbit.conformance.shrink import shrink
from lowbit.conformance.verdict import Failure
from lowbit.conformance.workers import InProcess, Worker, WorkerHung, WorkerLost

IMPORT_TIMEOUT = 300.0
MOST_LEFT_COMPILED = 32  # in the caller's process

AnyWorker = Worker | InProcess


class Suite:
    """Backends, loaded in up to `jobs` worker processes, or in this one when `jobs` is 0.

    Args:
        backends: Names or paths. In this process, also modules or other objects with ops as attributes.
        timeout: Seconds that one backend may take over one case, compiling included.
        failures: The folder for replay files. With None, failures are neither shrunk nor saved.
        quick: Whether workers compile the reference unoptimised, which takes a sixth of the time.
        plugins: Those that this process has imported, for the workers to import too.
    """

    def __init__(
        self,
        backends: Sequence[Any],
        jobs: int,
        timeout: float,
        failures: Path | None = None,
        seed: int = 0,
        *,
        quick: bool = False,
        plugins: Sequence[str] = (),
    ) -> None:
        make = functools.partial(Checker, list(backends), Additions(plugins) if jobs else None)
        # XLA's flags hold for a whole process, and someone else's kernel must compile as it does for them.
        environment = {"XLA_FLAGS": QUICK_XLA_FLAGS} if quick and all(name in BACKENDS for name in backends) else {}
        self._workers: list[AnyWorker] = [Worker(make, environment) for _ in range(jobs)] or [InProcess(make)]
        self._given, self._timeout, self._failures, self._seed = backends, timeout, failures, seed
        self._plugins = plugins
        self._first_failures: dict[tuple[str, str, str], Outcome] = {}
        try:
            self.backends: list[BackendInfo] = self._workers[0].call("describe", timeout=IMPORT_TIMEOUT)
        except BaseException as error:
            self.__exit__()
            if isinstance(error, WorkerLost):
                raise ValueError(f"{', '.join(backends)} failed to import: {error}.") from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()
        if isinstance(self._workers[0], InProcess):
            limit_compiled(MOST_LEFT_COMPILED)

    def run(self, recipes: Sequence[Recipe]) -> Iterator[tuple[int, list[Outcome]]]:
        """Each case's index and outcomes, as it finishes."""
        if len(self._workers) == 1:
            yield from enumerate(self._finish(self._workers[0], recipe) for recipe in recipes)
            return
        schedule, results = Schedule(recipes), queue.SimpleQueue[Any]()

        def drive(worker: AnyWorker) -> None:
            try:
                for index in schedule.share():
                    results.put((index, self._finish(worker, recipes[index])))
            except Exception as error:
                results.put(error)

        for worker in self._workers[: len(recipes)]:
            threading.Thread(target=drive, args=(worker,), daemon=True).start()
        for _ in recipes:
            if isinstance(result := results.get(), Exception):
                raise result
            yield result

    def _finish(self, worker: AnyWorker, recipe: Recipe) -> list[Outcome]:
        outcomes = list(self._attempts(worker, recipe, range(len(self.backends))))
        return [self._explained(worker, recipe, *pair) for pair in enumerate(outcomes)]

    def _attempts(self, worker: AnyWorker, recipe: Recipe, backends: Sequence[int]) -> Iterator[Outcome]:
        about = None
        for backend in backends:
            if about is None or not worker.running:
                about = worker.call("prepare", recipe)
            try:
                outcome = worker.call("attempt", backend, timeout=self._timeout)
            except WorkerLost as lost:
                name, how, *_ = self.backends[backend]
                failure = Failure(HANGS if isinstance(lost, WorkerHung) else CRASHES, str(lost))
                outcome = replace(about, backend=name, how=how, status="failed", failure=failure)
            # An aborted capture leaves torch's allocator and current stream in a bad state too.
            if outcome.failure and outcome.failure.rule in (POISONS, UNCAPTURABLE):
                worker.stop()
            yield outcome

    def _explained(self, worker: AnyWorker, recipe: Recipe, backend: int, outcome: Outcome) -> Outcome:
        """The first failure of each op, backend and rule is shrunk and saved. One fault often fails many cases."""
        if outcome.failure is None or self._failures is None:
            return outcome
        failure = outcome.failure
        if self._first_failures.setdefault((outcome.op, outcome.backend, failure.rule), outcome) is not outcome:
            return outcome

        def still_fails(candidate: Case) -> bool:
            nonlocal failure
            [again] = self._attempts(worker, Recipe.of(candidate), [backend])
            if again.failure is None or again.failure.rule != failure.rule:
                return False
            failure = again.failure
            return True

        case = recipe()
        # Each try of a hang costs the whole timeout, and this process cannot recover its device.
        fatal = failure.rule in (POISONS, UNCAPTURABLE) and isinstance(worker, InProcess)
        if not (failure.rule == HANGS or fatal or case.tiling):
            case = shrink(case, still_fails)
        outcome = replace(outcome, failure=failure, shrunk=case.with_values())
        try:
            path = save_failure(self._failures, case, outcome.backend, self._seed)
        except OSError as error:
            return replace(outcome, replay=f"not saved: {error}")
        return replace(outcome, replay=_how_to_replay(path, self._given[backend], self._plugins))


def _how_to_replay(path: Path, backend: Any, plugins: Sequence[str]) -> str:
    if not isinstance(backend, str):  # an object, which no command can name
        return f"lowbit.conformance.replay({str(path)!r}, backend)"
    options = [("--backend", backend)] * (backend not in BACKENDS) + [("--plugin", plugin) for plugin in plugins]
    return shlex.join(["lowbit", "replay", str(path), *itertools.chain(*options)])
