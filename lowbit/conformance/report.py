"""What a run found, as text and as JSON."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table

from lowbit.conformance.runner import Outcome
from lowbit.environment import environment

FORMAT_VERSION = 1


@dataclass
class Report:
    seed: int
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    @property
    def passed(self) -> bool:
        """A run that checked nothing has not passed."""
        return not self.failures and any(outcome.elements for outcome in self.outcomes)

    def summary(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        tally = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
        if self.passed or self.failures:
            return f"{'PASS' if self.passed else 'FAIL'}: {tally}"
        return f"FAIL: nothing was checked ({tally})"

    def table(self) -> Table:
        """Ops by backends."""
        backends = {outcome.backend: outcome.how for outcome in self.outcomes}
        table = Table("op", *(f"{name} ({how})" for name, how in backends.items()))
        for op in dict.fromkeys(outcome.op for outcome in self.outcomes):
            of_op = [outcome for outcome in self.outcomes if outcome.op == op]
            table.add_row(op, *(_cell([outcome for outcome in of_op if outcome.backend == name]) for name in backends))
        return table

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "lowbit conformance report",
            "version": FORMAT_VERSION,
            "passed": self.passed,
            "seed": self.seed,
            "environment": environment(),
            "notes": self.notes,
            "outcomes": [asdict(outcome) for outcome in self.outcomes],
        }


def describe_failure(outcome: Outcome, seed: int) -> str:
    assert outcome.failure is not None
    subject = f"{outcome.op} {outcome.format}".strip()
    return (
        f"FAIL {subject}, {outcome.backend} ({outcome.how}), seed {seed}, {outcome.label}\n"
        f"  rule      {outcome.failure.rule}\n"
        f"  input     {outcome.call}\n"
        f"  found     {outcome.failure.detail}"
    )


def _cell(outcomes: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    colours = {"failed": "red", "passed": "green", "skipped": "yellow"}
    return ", ".join(f"[{colour}]{counts[status]} {status}[/]" for status, colour in colours.items() if counts[status])
