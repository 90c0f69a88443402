"""Runs cases in workers, and has each fault explained and saved."""

import functools
import itertools
import queue
import shlex
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from lowbit.arrays import cdiv
from lowbit.conformance.backends import BACKENDS
from lowbit.conformance.case import Case, Recipe
from lowbit.conformance.explain import explain, format_clue, plainness
from lowbit.conformance.oracle import QUICK_XLA_FLAGS, limit_compiled
from lowbit.conformance.plugins import Additions
from lowbit.conformance.redraws import Redraws
from lowbit.conformance.replay_file import save_failure
from lowbit.conformance.report import Report
from lowbit.conformance.runner import CRASHES, HANGS, POISONS, UNCAPTURABLE, BackendInfo, Checker, Outcome, Outputs
from lowbit.conformance.schedule import Schedule
from lowbit.conformance.verdict import VALUE_RULES, Failure
from lowbit.conformance.workers import InProcess, Worker, WorkerHung, WorkerLost

IMPORT_TIMEOUT = 300.0
MOST_LEFT_COMPILED = 32  # in the caller's process
MOST_FAILURES_READ = 32  # of those that share a fault

AnyWorker = Worker | InProcess
Watch = Callable[[Iterator[Any], int], Iterable[Any]]  # passes on a number of finished cases, as a progress bar does


class Result(NamedTuple):
    recipe: Recipe
    backend: int
    outcome: Outcome


class Suite:
    """Backends, loaded in up to `jobs` worker processes, or in this one when `jobs` is 0.

    Args:
        backends: Names or paths. In this process, also modules or other objects with ops as attributes.
        timeout: Seconds that one backend may take over one case, compiling included.
        failures: The folder for replay files. With None, failures are neither explained nor saved.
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

    def check(
        self, recipes: Sequence[Recipe], report: Report, redraws: Redraws | None = None, watch: Watch | None = None
    ) -> None:
        """Runs the cases, replaces those that are refused, and explains the failures.

        However this ends, the report holds the cases that finished, in order.
        """
        done: list[Result] = []
        report.partial = True
        try:
            self._run_all(recipes, done, redraws, watch)
            if redraws:
                self._run_all(redraws.probes(), done, redraws, watch)
                self._run_all(redraws.replacements(), done, redraws, watch)
                report.shortfalls = redraws.shortfalls()
            report.partial = False
        finally:
            report.outcomes = [result.outcome for result in done]
        if self._failures is None:
            return
        for fault in dict.fromkeys(outcome.fault for outcome in report.failures):
            place, lead = self._explained({i: result for i, result in enumerate(done) if result.outcome.fault == fault})
            report.outcomes[place] = replace(lead, clues=(*format_clue(report.outcomes, lead), *lead.clues))

    def _run_all(
        self, recipes: Sequence[Recipe], done: list[Result], redraws: Redraws | None, watch: Watch | None
    ) -> None:
        finished: dict[int, list[Result]] = {}
        try:
            runs = self._run(recipes)
            for index, results in watch(runs, len(recipes)) if watch and recipes else runs:
                finished[index] = results
        finally:
            ordered = [result for index in sorted(finished) for result in finished[index]]
            done += ordered
        if redraws:
            for result in ordered:
                redraws.note(*result)

    def _run(self, recipes: Sequence[Recipe]) -> Iterator[tuple[int, list[Result]]]:
        """Each case's index and results, as it finishes."""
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

    def _finish(self, worker: AnyWorker, recipe: Recipe) -> list[Result]:
        if worker.running and worker.bloated:
            worker.stop()
        backends = range(len(self.backends)) if recipe.backend is None else [recipe.backend]
        if recipe.candidates is None:
            return [
                Result(recipe, *pair) for pair in zip(backends, self._attempts(worker, recipe, backends), strict=True)
            ]
        for candidate in (replace(recipe, make=make) for make in recipe.candidates()):
            [outcome] = self._attempts(worker, candidate, backends)
            if outcome.is_evidence:
                return [Result(candidate, backends[0], outcome)]
        return []

    def _attempts(self, worker: AnyWorker, recipe: Recipe, backends: Sequence[int]) -> Iterator[Outcome]:
        about = None
        for backend in backends:
            if about is None or not worker.running:
                about = worker.call("prepare", recipe.format, recipe.make)
            try:
                worker.call("call", backend, timeout=self._timeout)
                outcome = worker.call("conclude")
            except WorkerLost as lost:
                name, how, *_ = self.backends[backend]
                failure = Failure(HANGS if isinstance(lost, WorkerHung) else CRASHES, str(lost))
                outcome = replace(about, backend=name, how=how, status="failed", failure=failure)
            # An aborted capture leaves torch's allocator and current stream in a bad state too.
            if outcome.failure and outcome.failure.rule in (POISONS, UNCAPTURABLE):
                worker.stop()
            yield outcome

    def _explained(self, failed: dict[int, Result]) -> tuple[int, Outcome]:
        """Explains and saves the plainest of the failures that share a fault. Gives its key and its new outcome."""
        worker, places = self._workers[0], list(failed)
        places = places[:: cdiv(len(places), MOST_FAILURES_READ)]
        cases = {place: failed[place].recipe() for place in places}
        places.sort(key=lambda place: plainness(cases[place], failed[place].outcome))
        case, (_, backend, lead) = cases[places[0]], failed[places[0]]

        def run(candidate: Case) -> tuple[Outcome, Outputs]:
            [outcome] = self._attempts(worker, Recipe.of(candidate), [backend])
            is_wrong = outcome.failure and outcome.failure.rule in VALUE_RULES
            return outcome, worker.call("outputs") if is_wrong else ()

        assert lead.failure is not None and self._failures is not None
        # Each try of a hang costs the whole timeout, and this process cannot recover its device.
        fatal = lead.failure.rule in (POISONS, UNCAPTURABLE) and isinstance(worker, InProcess)
        if not (lead.failure.rule == HANGS or fatal or case.tiling):
            case, lead = explain([cases[place] for place in places], lead, run)
        try:
            path = save_failure(self._failures, case, lead.backend, self._seed)
        except OSError as error:
            return places[0], replace(lead, replay=f"not saved: {error}")
        return places[0], replace(lead, replay=_how_to_replay(path, self._given[backend], self._plugins))


def _how_to_replay(path: Path, backend: Any, plugins: Sequence[str]) -> str:
    if not isinstance(backend, str):  # an object, which no command can name
        return f"lowbit.conformance.replay({str(path)!r}, backend)"
    options = [("--backend", backend)] * (backend not in BACKENDS) + [("--plugin", plugin) for plugin in plugins]
    return shlex.join(["lowbit", "replay", str(path), *itertools.chain(*options)])
