"""A Mac's report of conformance and speed, as one folder to send.

python -m lowbit.bench.metal_report FOLDER
"""

import subprocess
import sys
from pathlib import Path

import torch
import typer

from lowbit.cli.common import refuse, refusing_bad_input, say


def report(folder: Path) -> None:
    """Run the conformance suite and the benchmark on this Mac's GPU, and write their results into FOLDER."""
    if not torch.backends.mps.is_available():
        refuse("the report needs an Apple GPU, and torch finds none.")
    with refusing_bad_input():
        folder.mkdir(parents=True, exist_ok=True)
    conform: list[str | Path] = ["conform", "--backend", "metal", "--jobs", "1", "--failures", folder / "failures"]
    commands: list[list[str | Path]] = [
        [*conform, "--json", folder / "conformance.json", "--html", folder / "conformance.html"],
        ["bench", "--suite", "metal", "--json", folder / "speed.json"],
    ]
    statuses = [subprocess.run([sys.executable, "-m", "lowbit", *command]).returncode for command in commands]
    say(f"The report is in {folder}.")
    raise typer.Exit(int(any(statuses)))


if __name__ == "__main__":
    typer.run(report)
