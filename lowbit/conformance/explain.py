"""Turns the failures that one fault causes into one small case, with clues to the fault."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lowbit.conformance import patterns
from lowbit.conformance.case import Case, leaves
from lowbit.conformance.experiments import is_spoilt, isolate, size_clues
from lowbit.conformance.pictures import error_map, values_of, worst_row
from lowbit.conformance.runner import Outcome, Outputs, expectation
from lowbit.conformance.shrink import is_valid, shrink
from lowbit.conformance.simpler import changed_options
from lowbit.conformance.verdict import NON_FINITE, VALUE_RULES, first_mismatch

SECONDS = 30.0  # for experiments and shrinking together, of which shrinking takes at most half
ENOUGH_ELEMENTS = 256  # to show a pattern

Run = Callable[[Case], tuple[Outcome, Outputs]]


def plainness(case: Case, outcome: Outcome) -> tuple[object, ...]:
    """Sorts first a case that is finite and contiguous, and small but not too small to show a pattern."""
    arrays = leaves(case.arguments)
    size = sum(math.prod(array.shape) for array in arrays)
    awkward = size < ENOUGH_ELEMENTS, any(length % 2 for length in arrays[0].shape[-1:])
    extras = len(changed_options(case)), case.dtype != "float32", len(case.layouts)
    return _vagueness(outcome), is_spoilt(case), *awkward, *extras, size


def _vagueness(outcome: Outcome) -> int:
    """A wrong number says more than a missing zero, and that more than a stray NaN."""
    assert outcome.failure is not None
    expects_zero = re.search("expected (exactly )?-?0[, ]", outcome.failure.detail)
    return 2 * (outcome.failure.rule == NON_FINITE) + bool(expects_zero)


def explain(failing: Sequence[Case], lead: Outcome, run: Run) -> tuple[Case, Outcome]:
    """The least case that fails as `lead` does, and `lead` with what was learnt. Its case comes first in `failing`."""
    deadline, latest = time.monotonic() + SECONDS, lead

    def status(case: Case) -> str:
        nonlocal latest
        if time.monotonic() > deadline or not is_valid(case):
            return "not run"
        outcome, _ = run(case)
        if outcome.failure is None:
            return outcome.status
        if outcome.fault != lead.fault or _vagueness(outcome) > _vagueness(latest):
            return "failed otherwise"
        latest = outcome
        return "failed"

    with np.errstate(all="ignore"):
        plain, clues, needs_values = isolate(failing[0], failing, status)
        small = shrink(plain, lambda case: status(case) == "failed", SECONDS / 2)
        lead = replace(lead, failure=latest.failure, shrunk=values_of(small))
        # Where particular values cause the failure, cutting an axis may only drop them.
        sizes = [] if needs_values else size_clues(small, [plain, *failing[1:]], status)
        if lead.failure and lead.failure.rule in VALUE_RULES:
            with_option = {name: i for i, case in reversed(list(enumerate(failing))) for name in changed_options(case)}
            others = [failing[i] for i in sorted({0, *with_option.values()})]  # the plainest, and one for each option
            lead = _with_patterns(lead, plain, small, others, run)
    return small, replace(lead, clues=(*clues, *lead.clues, *sizes))


def _with_patterns(lead: Outcome, plain: Case, small: Case, others: Sequence[Case], run: Run) -> Outcome:
    results = [result for case in (plain, *others, small) if (result := _result(case, run))]
    if not results:  # the kernel is not deterministic
        return lead
    mismatches = [result.mismatch for result in results]
    cause = patterns.other_option(results) or next(filter(None, map(patterns.other_order, results)), None)
    clues = [cause] if cause else [patterns.in_values(mismatches[0]), patterns.in_positions(mismatches[0])]
    values = worst_row(mismatches[-1]) if results[-1].case is small else None
    return replace(lead, clues=tuple(filter(None, clues)), values=values, errors=error_map(mismatches[0]))


def _result(case: Case, run: Run) -> patterns.Wrong | None:
    outcome, outputs = run(case)
    if outcome.failure is None or outcome.failure.rule not in VALUE_RULES:
        return None
    mismatch = first_mismatch(outputs, expectation(case))
    return patterns.Wrong(case, outputs, mismatch) if mismatch else None


def format_clue(outcomes: Sequence[Outcome], lead: Outcome) -> list[str]:
    """A format may have passed by luck, unless the others failed most of their cases."""
    fault, subject = lead.fault, (lead.op, lead.backend)
    checked = [outcome for outcome in outcomes if (outcome.op, outcome.backend) == subject and outcome.is_evidence]
    failed = list(dict.fromkeys(outcome.format for outcome in checked if outcome.fault == fault))
    passed = list(dict.fromkeys(outcome.format for outcome in checked if outcome.format not in failed))
    theirs = [outcome.fault == fault for outcome in checked if outcome.format in failed]
    if not passed or 2 * sum(theirs) <= len(theirs) or len(theirs) < 3:
        return []
    return [f"It fails only in {', '.join(failed)}, and passes in {', '.join(passed)}."]
