"""The part of `lowbit bench` behind --op and --backend: the suite checks each kernel, and then it is timed."""

from collections.abc import Sequence
from dataclasses import replace

import typer

from lowbit.bench.results import Options
from lowbit.bench.suites import Job
from lowbit.cli.common import choices, error_console, refuse, refusing_bad_input, say

DEFAULT_FORMATS = ("q5_k", "nf4")


def checked_jobs(op: list[str] | None, backend: str | None, options: Options, plugins: Sequence[str]) -> list[Job]:
    """Exits with 1 unless the user's backend passes, or without one the Triton kernels."""
    from lowbit.bench import any_op
    from lowbit.conformance.api import conform
    from lowbit.conformance.backends import load_backend
    from lowbit.conformance.ops import OPS

    with refusing_bad_input():
        checked, ours = load_backend(backend or "triton"), load_backend("triton")
    if checked.device != any_op.DEVICE or not checked.graphs:
        refuse(f"{checked.name} cannot be timed: it must take torch tensors on the GPU, and work in a CUDA graph.")
    ops = choices("--op", op, checked.ops) or list(checked.ops)
    for name in ops:
        if name not in ours.ops or OPS[name].plain is None:
            refuse(f"{name} cannot be timed: it needs a Triton implementation, and `plain` in its register_cases.")
    jobs = []
    for name in ops:
        formats = (options.formats or (() if backend else DEFAULT_FORMATS)) if OPS[name].formats else ()
        with refusing_bad_input(), error_console.status(f"Checking {name}"):
            report = conform(checked.name, name, format=formats, failures="failures", plugin=plugins)
        say("\n".join([*report.explanations(), f"{name}: {report.summary()}"]))
        if not report.passed:
            raise typer.Exit(1)
        passed = list(dict.fromkeys(outcome.format for outcome in report.outcomes if outcome.status == "passed"))
        formats = passed if options.formats else [name for name in DEFAULT_FORMATS if name in passed] or passed
        jobs.append(Job("any_op", replace(options, op=name, formats=formats, backend=backend and checked.module)))
    return jobs
