"""`lowbit replay`."""

from pathlib import Path
from typing import Annotated

import typer

from lowbit.cli.common import Plugins, load_plugins, refuse, refusing_bad_input, say
from lowbit.cli.conform import Backends, Jobs, Timeout, backend_names
from lowbit.conformance.workers import start_importing


def replay(
    file: Annotated[Path, typer.Argument(help="A replay file that `lowbit conform` saved.")],
    backend: Backends = None,
    plugin: Plugins = None,
    jobs: Jobs = None,
    timeout: Timeout = 120,
) -> None:
    """Run a saved case again.

    Exits with 0 on a pass, 1 on a failure and 2 on a wrong call.
    """
    if jobs != 0:
        start_importing()
    from lowbit.conformance.backends import BACKENDS
    from lowbit.conformance.case import Recipe
    from lowbit.conformance.pictures import values_of
    from lowbit.conformance.replay_file import load
    from lowbit.conformance.report import Report
    from lowbit.conformance.suite import Suite

    plugins = load_plugins(plugin)
    with refusing_bad_input():
        case, saved_backend, seed = load(file)
        # Importing whatever a file names would let it run code.
        if not backend and saved_backend not in BACKENDS:
            refuse(f"{file} failed on {saved_backend!r}, which is not one of lowbit's own. Name it with --backend.")
        suite = Suite(backend_names(backend) or [saved_backend], 0 if jobs == 0 else 1, timeout, plugins=plugins)
    report = Report(seed)
    with suite, refusing_bad_input():
        suite.check([Recipe.of(case)], report)
    say(f"{case.op}: {values_of(case)}")
    say("\n".join([*report.explanations(), *report.skips()]))
    say(report.summary())
    raise typer.Exit(0 if report.passed else 1)
