"""What a suite takes and gives, and how its results are shown."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.markup import escape
from rich.table import Table

FORMAT_VERSION = 1
OURS = "lowbit"


@dataclass(frozen=True)
class Options:
    """Whatever is empty means the suite's own defaults.

    Attributes:
        ggml: A folder that holds ggml's CUDA library.
        groups: The cases of a suite that are not formats, such as its ops or its architectures.
        peers: Of the peers that take long to set up, only these run.
        models, llama_cpp: For `decode`: GGUF files or names of made-up models, and the folder of llama.cpp's programs.
        op, backend: For `any_op`: the op, and the module of a user's kernel for it.
    """

    formats: Sequence[str] = ()
    rows: Sequence[int] = ()
    shapes: Sequence[tuple[int, int]] = ()
    ggml: Path | None = None
    groups: Sequence[str] = ()
    peers: Collection[str] = ()
    models: Sequence[str] = ()
    llama_cpp: Path | None = None
    op: str = ""
    backend: Any = None

    def wants(self, peer: str) -> bool:
        return not self.peers or peer in self.peers


@dataclass(frozen=True)
class Row:
    """One measurement of ours and its peers, in microseconds per call.

    Attributes:
        group: Rows of a group differ only in their shape, and are summed up by a geometric mean.
        device_us: By implementation, OURS first.
        host_us: What an eager call costs the host, likewise.
        nbytes: The fewest bytes that the op must move.
        flops: The arithmetic that it must do.
        format, batch: The weights' format, and the rows of x or the tokens, where an op has them.
        weight_bytes: For a whole model, the memory that each implementation's weights take.
    """

    op: str
    group: str
    shape: str
    device_us: dict[str, float]
    host_us: dict[str, float] = field(default_factory=dict)
    nbytes: int = 0
    flops: int = 0
    format: str = ""
    batch: int = 0
    weight_bytes: dict[str, int] = field(default_factory=dict)


class Limits(NamedTuple):
    """The most that a card's memory reads and its tensor cores compute."""

    bytes_per_us: float
    flops_per_us: float


class WrongResult(Exception):
    """An implementation failed the check that comes before its timing."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}"


def table(rows: Sequence[Row]) -> Table:
    """The rows of one op. Beside a peer's time stands its ratio to ours, so above 1× we are faster."""
    peers = [name for name in dict.fromkeys(name for row in rows for name in row.device_us) if name != OURS]
    result = Table("case", "shape", title=f"{rows[0].op}, µs per call", box=box.SIMPLE_HEAD, pad_edge=False)
    if sizes := rows[0].weight_bytes:
        result.caption = "weights: " + ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in sizes.items())
    for heading in (OURS, *peers, "TB/s", "TFLOP/s", "host"):
        result.add_column(heading, justify="right")
    for group in dict.fromkeys(row.group for row in rows):
        members = [row for row in rows if row.group == group]
        for row in members:
            ours, times = row.device_us[OURS], row.device_us
            result.add_row(
                escape(group),
                escape(row.shape),
                f"{ours:.1f}",
                *(f"{times[peer]:.1f} ({times[peer] / ours:.2f}×)" if peer in times else "" for peer in peers),
                f"{row.nbytes / ours / 1e6:.2f}" if row.nbytes else "",
                f"{row.flops / ours / 1e6:.0f}" if row.flops else "",
                f"{row.host_us[OURS]:.0f}" if OURS in row.host_us else "",
            )
        if len(members) > 1:
            means = mean_ratios(members)
            cells = (f"{means[peer]:.2f}×" if peer in means else "" for peer in peers)
            result.add_row("", "geometric mean", "", *cells, style="bold", end_section=True)
    return result


def mean_ratios(rows: Sequence[Row]) -> dict[str, float]:
    """For each peer that ran in every row, the geometric mean of its time over ours."""
    return {
        peer: statistics.geometric_mean(row.device_us[peer] / row.device_us[OURS] for row in rows)
        for peer in rows[0].device_us
        if peer != OURS and all(peer in row.device_us for row in rows)
    }


def to_json(rows: Sequence[Row], environment: dict[str, str]) -> dict[str, Any]:
    return {
        "kind": "lowbit benchmark report",
        "version": FORMAT_VERSION,
        "environment": environment,
        "rows": [asdict(row) for row in rows],
    }
