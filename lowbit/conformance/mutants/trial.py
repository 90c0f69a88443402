"""Puts the edited kernels through the suite, and reports which it fails."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from rich.table import Table

from lowbit.conformance.case import Recipe, arrays_in
from lowbit.conformance.mutants.baselines import CRITERIA, failed_criteria
from lowbit.conformance.mutants.edits import Edit
from lowbit.conformance.mutants.patches import misdeclared
from lowbit.conformance.ops import OPS
from lowbit.conformance.runner import RAISES, attempt, expectation
from lowbit.environment import environment

FORMAT_VERSION = 1


@dataclass
class Finding:
    """`rule` and `case` are those of the first failure, and `cases` counts the ones that ran up to it."""

    op: str
    name: str
    language: str
    wrong: bool
    cases: int = 0
    rule: str | None = None
    case: str | None = None
    failed_baselines: list[str] = field(default_factory=list)

    @property
    def problem(self) -> str | None:
        if self.rule == RAISES or not self.cases:  # any test would notice, so this is no credit to the suite
            return "BROKEN"
        if self.wrong != (self.rule is not None):
            return "SURVIVED" if self.wrong else "FALSE ALARM"
        return None

    def __str__(self) -> str:
        end = self.case or f"passed {self.cases} cases"
        return f"{self.problem or ('caught' if self.wrong else 'passed')} {self.op}, {self.name}: {end}"


def try_edits(edits: Sequence[Edit], cases_of: Callable[[Sequence[str]], Sequence[Recipe]], seed: int) -> list[Finding]:
    """The edits of one op. `cases_of` gives its cases in the named formats, or with no names in all."""
    groups = defaultdict[tuple[str, ...], list[Edit]](list)
    for edit in (edit for edit in edits if not edit.declaration):
        groups[tuple(edit.formats)].append(edit)
    findings = [finding for formats, group in groups.items() for finding in _try(group, cases_of(formats), seed)]
    for edit in (edit for edit in edits if edit.declaration):
        with misdeclared(edit.declaration, edit.apply) as format:
            findings += _try([replace(edit, formats=[format])], cases_of([format]), seed)
    return findings


def _try(edits: Sequence[Edit], recipes: Sequence[Recipe], seed: int) -> list[Finding]:
    """Each edit runs until its first failure, the smallest cases first, and all share each case's expectation."""
    trials = [(edit, edit.load(), Finding(edit.op, edit.name, edit.language, edit.wrong)) for edit in edits]
    with np.errstate(all="ignore"):
        for recipe in sorted(recipes, key=_size):
            running = [(backend, finding) for _, backend, finding in trials if finding.rule is None]
            if not running:
                break
            case = recipe()
            alternatives = expectation(case)
            for backend, finding in running:
                outcome = attempt(case, backend, alternatives)
                finding.cases += outcome.status != "skipped"
                if outcome.failure:
                    finding.rule = outcome.failure.rule
                    finding.case = f"{case.format} {case.label}: {finding.rule}: {outcome.failure.detail}".strip()
        for edit, backend, finding in trials:
            if finding.rule != RAISES:
                format = next(iter(edit.formats or OPS[edit.op].formats), "")
                finding.failed_baselines = failed_criteria(backend, edit.op, format, seed)
    return [finding for _, _, finding in trials]


def _size(recipe: Recipe) -> int:
    return sum(array.size for array in arrays_in(recipe().arguments))


def table(findings: Sequence[Finding]) -> Table:
    def row(title: str, group: list[Finding]) -> list[str]:
        by_suite = sum(finding.rule not in (None, RAISES) for finding in group)
        by_baselines = [sum(name in finding.failed_baselines for finding in group) for name in CRITERIA]
        return [title, *map(str, (len(group), by_suite, *by_baselines))]

    mutants = [finding for finding in findings if finding.wrong]
    result = Table("rejected", "of", "lowbit", *CRITERIA)
    for op in dict.fromkeys(finding.op for finding in mutants):
        result.add_row(*row(op, [finding for finding in mutants if finding.op == op]))
    result.add_section()
    result.add_row(*row("all mutants", mutants))
    result.add_row(*row("right variants", [finding for finding in findings if not finding.wrong]))
    return result


def to_json(findings: Sequence[Finding], seed: int, profile: str, partial: bool) -> dict[str, Any]:
    return {
        "kind": "lowbit mutant report",
        "version": FORMAT_VERSION,
        "passed": not partial and not any(finding.problem for finding in findings),
        "partial": partial,
        "seed": seed,
        "profile": profile,
        "environment": environment(),
        "findings": [asdict(finding) | {"problem": finding.problem} for finding in findings],
    }
