"""`lowbit conform`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from lowbit.cli.common import (
    check_writable,
    choices,
    console,
    error_console,
    refuse,
    refusing_bad_input,
    say,
    write_json,
)
from lowbit.formats import FORMATS

MAX_CASES = 1_000_000


def conform(
    op: Annotated[list[str] | None, typer.Option(help="Only these ops. Repeat the option or use commas.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Only these of ref, triton and metal.")] = None,
    format: Annotated[list[str] | None, typer.Option(help="Only these weight formats, such as q5_k.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Determines every case.")] = 0,
    cases: Annotated[
        int | None, typer.Option(min=1, max=MAX_CASES, help="Cases for each op and format.", show_default="by op")
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE.gguf", help="Check dequantize and linear on this file's tensors.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Worker processes.")] = 1,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JSON.")] = None,
) -> None:
    """Run the same seeded cases on every backend. Exits with 0 on a pass, 1 on a failure and 2 on a wrong call."""
    from lowbit.conformance.backends import BACKENDS, load_backend, missing
    from lowbit.conformance.ops import OPS
    from lowbit.conformance.real_weights import file_cases
    from lowbit.conformance.report import Report, describe_failure
    from lowbit.conformance.runner import random_cases, run

    ops, formats = choices("--op", op, OPS) or list(OPS), choices("--format", format, FORMATS)
    check_writable("--json", json)
    report = Report(seed)
    backends = []
    for name in choices("--backend", backend, BACKENDS) or BACKENDS:
        if (reason := missing(name)) is None:
            backends.append(name)
        elif backend:
            refuse(f"the {name} backend cannot run here: {reason}.")
        else:
            report.notes.append(f"Left out the {name} backend: {reason}.")

    if weights is None:
        recipes = random_cases(ops, formats, seed, cases)
        cause = f"--format selects no case of {', '.join(ops)}"
    else:
        has_gpu = any(load_backend(name).on_gpu for name in backends)
        with refusing_bad_input():
            recipes, notes = file_cases(weights, ops, formats, seed, cases, has_gpu)
        report.notes += notes
        cause = f"--weights runs dequantize and linear on quantised tensors, and the options select none of {weights}"
    for note in report.notes:
        say(note)
    if not recipes:
        refuse(f"nothing to check: {cause}.")

    for outcomes in track(run(recipes, backends, jobs), "Checking", len(recipes), console=error_console):
        report.outcomes += outcomes
        for outcome in outcomes:
            if outcome.failure:
                say(describe_failure(outcome, seed))
    if json is not None:
        write_json(json, report.to_json())
    console.print(report.table())
    say(report.summary())
    raise typer.Exit(0 if report.passed else 1)
