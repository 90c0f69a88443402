"""Runs cases on backends."""

import functools
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from lowbit.conformance.backends import Backend, BrokenContract, load_backend
from lowbit.conformance.case import Case, draw_case
from lowbit.conformance.op import Expected
from lowbit.conformance.ops import OPS
from lowbit.conformance.verdict import Failure, Verdict, judge

Recipe = Callable[[], Case]  # picklable, so that a worker makes the case's arrays itself


@dataclass(frozen=True)
class Outcome:
    """One case on one backend. `elements` and `error` are those of its Verdict."""

    op: str
    format: str
    label: str
    dtype: str
    call: str
    backend: str
    how: str
    status: Literal["passed", "failed", "skipped"]
    elements: int = 0
    error: float = 0.0
    failure: Failure | None = None


def random_cases(ops: Sequence[str], formats: Sequence[str], seed: int, count: int | None) -> list[Recipe]:
    """`count` cases for each op and format, or the op's default. No `formats` means all, and the ops that have none."""
    return [
        functools.partial(_random_case, name, format, seed, index)
        for name in ops
        for format in OPS[name].formats or ("",)
        if not formats or format in formats
        for index in range(OPS[name].count if count is None else count)
    ]


def run(recipes: Sequence[Recipe], backends: Sequence[str], jobs: int = 1) -> Iterator[list[Outcome]]:
    """Each case's outcomes, in order."""
    work = functools.partial(_run_recipe, tuple(backends))
    if jobs == 1:
        yield from map(work, recipes)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from pool.map(work, recipes)


def check(case: Case, backends: Sequence[Backend]) -> list[Outcome]:
    with np.errstate(all="ignore"):
        alternatives = OPS[case.op].expect(**case.arguments)
    outcomes = []
    for backend in backends:
        about = (case.op, case.format, case.label, case.dtype, str(case), backend.name, backend.how)
        if not backend.supports(case):
            outcomes.append(Outcome(*about, "skipped"))
            continue
        verdict = _verdict(case, backend, alternatives)
        status: Literal["passed", "failed"] = "failed" if verdict.failure else "passed"
        outcomes.append(Outcome(*about, status, verdict.elements, verdict.error, verdict.failure))
    return outcomes


def _verdict(case: Case, backend: Backend, alternatives: Sequence[tuple[Expected, ...]]) -> Verdict:
    op = OPS[case.op]
    try:
        outputs = op.observe(backend.call(op, case, alternatives[0][0]), case.arguments)
    except BrokenContract as broken:
        return Verdict(broken.failure)
    except Exception as error:
        return Verdict(Failure("a valid call does not raise", "".join(traceback.format_exception_only(error)).strip()))
    return judge(outputs, alternatives)


def _random_case(op: str, format: str, seed: int, index: int) -> Case:
    return draw_case(OPS[op], format, seed, index)


def _run_recipe(backends: tuple[str, ...], recipe: Recipe) -> list[Outcome]:
    return check(recipe(), [load_backend(name) for name in backends])
