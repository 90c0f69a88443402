"""What a run found, as text and as JSON."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table
from rich.text import Text

from lowbit.conformance.runner import Outcome
from lowbit.environment import environment
from lowbit.formats import FORMATS
from lowbit.printing import one_line

FORMAT_VERSION = 1
COLOURS = {"failed": "red", "passed": "green", "skipped": "yellow"}


@dataclass
class Report:
    """`outcomes` has an entry for each case on each backend.

    Attributes:
        partial: Whether the run was cut short.
        shortfalls: A line for each op and format of which a kernel accepted too few cases.
    """

    seed: int
    profile: str = "quick"
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    partial: bool = False
    shortfalls: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.failure]

    @property
    def backends(self) -> dict[str, str]:
        """How each ran."""
        return {outcome.backend: outcome.how for outcome in self.outcomes}

    @property
    def passed(self) -> bool:
        """A run that checked too little, or that did not finish, has not passed."""
        checked = any(outcome.elements for outcome in self.outcomes)
        return checked and not (self.partial or self.failures or self.shortfalls)

    @property
    def without_oracle(self) -> list[str]:
        """The formats that were checked against their own declaration only, which may itself be wrong."""
        checked = dict.fromkeys(outcome.format for outcome in self.outcomes if outcome.elements)
        return [name for name in checked if name in FORMATS and FORMATS[name].oracle is None]

    @property
    def leads(self) -> list[Outcome]:
        """One of each group of failures that share a fault: the one that was explained, or else the first.

        The largest group comes first.
        """
        leads: dict[object, Outcome] = {}
        for outcome in self.failures:
            if outcome.replay or outcome.fault not in leads:
                leads[outcome.fault] = outcome
        sizes = Counter(outcome.fault for outcome in self.failures)
        return sorted(leads.values(), key=lambda lead: -sizes[lead.fault])

    def explanations(self) -> list[str]:
        return [self.describe(outcome, in_full=True) for outcome in self.leads]

    def summary(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        tally = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
        if self.partial:
            return f"PARTIAL: stopped after {tally}"
        if self.passed:
            caveat = f". With no oracle, self-consistent only: {', '.join(self.without_oracle)}"
            return f"PASS: {tally}{caveat * bool(self.without_oracle)}"
        if self.failures:
            return f"FAIL: {tally}"
        amount = "too little" if any(outcome.elements for outcome in self.outcomes) else "nothing"
        return f"FAIL: {amount} was checked ({tally})"

    def skips(self) -> list[str]:
        """A line for each backend and reason, and the shortfalls."""
        counts = Counter((outcome.backend, outcome.reason) for outcome in self.outcomes if outcome.reason)
        lines = [f"Skipped {count} on {backend}: {reason}" for (backend, reason), count in counts.items()]
        return list(map(one_line, lines + self.shortfalls))

    def describe(self, outcome: Outcome, *, in_full: bool = False, with_clues: bool = True) -> str:
        """A failure. One that was not explained takes one line, unless `in_full`."""
        assert outcome.failure is not None
        subject = f"{outcome.op} {outcome.format}".strip()
        title = one_line(f"FAIL {subject}, {outcome.backend} ({outcome.how}), seed {self.seed}, {outcome.label}")
        if not (in_full or outcome.replay):
            return f"{title}: {outcome.failure.rule}: {one_line(outcome.failure.detail)}"
        rows = {
            "clues": "\n".join(outcome.clues * with_clues),
            "rule": outcome.failure.rule + self._how_often(outcome),
            "input": outcome.call,
            "shrunk to": outcome.shrunk,
            "values": outcome.values,
            "found": outcome.failure.detail,
            "replay": outcome.replay,
        }
        lines = (f"  {name:10}{textwrap.indent(text, ' ' * 12).lstrip()}" for name, text in rows.items() if text)
        return "\n".join([title, *lines])

    def _how_often(self, lead: Outcome) -> str:
        if not lead.replay:
            return ""
        ran = [each for each in self.outcomes if (each.op, each.backend) == (lead.op, lead.backend) and not each.reason]
        return f" ({sum(each.fault == lead.fault for each in ran)} of {len(ran)} cases fail likewise)"

    def table(self) -> Table:
        """Ops by backends."""
        table = Table("op")
        for name, how in self.backends.items():
            table.add_column(Text(f"{name} ({how})"), overflow="fold")
        for op in dict.fromkeys(outcome.op for outcome in self.outcomes):
            of_op = [outcome for outcome in self.outcomes if outcome.op == op]
            cells = (tally(outcome for outcome in of_op if outcome.backend == name) for name in self.backends)
            table.add_row(op, *(", ".join(f"[{COLOURS[s]}]{n} {s}[/]" for s, n in cell.items()) for cell in cells))
        return table

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "lowbit conformance report",
            "version": FORMAT_VERSION,
            "passed": self.passed,
            "partial": self.partial,
            "seed": self.seed,
            "profile": self.profile,
            "environment": environment(),
            "notes": self.notes,
            "shortfalls": self.shortfalls,
            "self_consistent_only": self.without_oracle,
            "outcomes": [asdict(outcome) for outcome in self.outcomes],
        }


def tally(outcomes: Iterable[Outcome]) -> dict[str, int]:
    """The statuses that occur, the worst first."""
    counts = Counter[str](outcome.status for outcome in outcomes)
    return {status: counts[status] for status in COLOURS if counts[status]}
