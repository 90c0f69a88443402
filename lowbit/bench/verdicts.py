"""Holds a run's results against the targets."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from rich import box
from rich.table import Table

from lowbit.bench.results import OURS, Limits, Row
from lowbit.bench.targets import Case, Target


@dataclass(frozen=True)
class Verdict:
    """A target is as far as its worst case.

    Attributes:
        ratio, worst: The peer's time over ours in that case, and its name.
        share, limit: How much of the card's "bandwidth" or "FLOP" limit it reaches, whichever is the nearer.
    """

    target: Target
    status: Literal["met", "missed", "not measured"]
    ratio: float | None = None
    worst: str | None = None
    share: float | None = None
    limit: str | None = None


class _Figure(NamedTuple):
    ratio: float
    name: str
    rows: list[Row]


def judge(target: Target, rows: Sequence[Row], limits: Limits) -> Verdict:
    figures = []
    for case in target.cases:
        members = _rows_of(case, rows)
        try:
            ratios = [_ratio(target, row, rows) for row in members]
        except LookupError:
            ratios = []
        if not ratios:
            return Verdict(target, "not measured")
        if target.mean:
            figures.append(_Figure(statistics.geometric_mean(ratios), members[0].group, members))
        else:
            figures += [_Figure(ratio, f"{row.group}, {row.shape}", [row]) for ratio, row in zip(ratios, members)]
    worst = min(figures, key=lambda figure: figure.ratio)
    share, limit = (None, None) if target.on_host else _share(worst.rows, limits)
    return Verdict(target, "met" if worst.ratio >= target.ratio else "missed", worst.ratio, worst.name, share, limit)


def _rows_of(case: Case, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if (row.op, row.batch) == (case.op, case.rows) and case.kind in (row.format, row.group)]


def _ratio(target: Target, row: Row, rows: Sequence[Row]) -> float:
    """Raises LookupError when a peer did not run."""
    if target.on_host:
        times = [other.host_us["cuBLAS"] for other in rows if (other.op, other.batch) == ("linear", 1)]
        if not times:
            raise LookupError
        return statistics.median(times) / row.host_us[OURS]
    beside = row
    if target.peer_kind is not None:
        beside = {other.shape: other for other in _rows_of(Case(row.op, target.peer_kind, row.batch), rows)}[row.shape]
    return min(beside.device_us[peer] for peer in target.peers) / row.device_us[OURS]


def _share(rows: Sequence[Row], limits: Limits) -> tuple[float, str]:
    def mean(least_us: list[float]) -> float:
        shares = [least / row.device_us[OURS] for least, row in zip(least_us, rows)]
        return statistics.geometric_mean(shares) if all(shares) else 0

    return max(
        (mean([row.nbytes / limits.bytes_per_us for row in rows]), "bandwidth"),
        (mean([row.flops / limits.flops_per_us for row in rows]), "FLOP"),
    )


def table(verdicts: Sequence[Verdict], limits: Limits) -> Table:
    headings = ("op", "cases", "against", "target", "measured", "verdict", "worst case", "share of limit")
    caption = f"limits in this run: {limits.bytes_per_us / 1e6:.2f} TB/s, {limits.flops_per_us / 1e6:.0f} TFLOP/s"
    result = Table(*headings, title="targets, as the peer's time over ours", caption=caption, box=box.SIMPLE_HEAD)
    for verdict in verdicts:
        target = verdict.target
        result.add_row(
            target.op,
            _describe_cases(target),
            " and ".join(target.peers) + ", host time" * target.on_host,
            f"{target.ratio:.3f}×",
            "" if verdict.ratio is None else f"{verdict.ratio:.3f}×",
            verdict.status,
            verdict.worst,
            "" if verdict.share is None else f"{verdict.share:.0%} {verdict.limit}",
            style="red" if verdict.status == "missed" else None,
        )
    return result


def _describe_cases(target: Target) -> str:
    kinds = " / ".join(target.kinds) if len(target.kinds) <= 4 else f"{len(target.kinds)} formats"
    rows = f"rows {' / '.join(map(str, target.rows))}" if any(target.rows) else ""
    return ", ".join(filter(None, (kinds, rows, "mean" * target.mean)))


def to_json(verdicts: Sequence[Verdict], limits: Limits) -> dict[str, Any]:
    """What a run of the targets adds to a report."""
    return {"limits": limits._asdict(), "targets": [asdict(verdict) for verdict in verdicts]}
