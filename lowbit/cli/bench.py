"""`lowbit bench`."""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lowbit.bench import verdicts
from lowbit.bench.results import Limits, Options, Row, WrongResult, table, to_json
from lowbit.bench.suites import ON_REQUEST, SUITES, Job, jobs_for
from lowbit.bench.targets import TARGETS
from lowbit.cli.bench_ops import checked_jobs
from lowbit.cli.common import (
    Plugins,
    check_writable,
    choices,
    console,
    error_console,
    items,
    load_plugins,
    refuse,
    refusing_bad_input,
    say,
    write_json,
)
from lowbit.formats import FORMATS

MAX_ROWS, MAX_WEIGHTS = 65536, 2**31
PLOTTED_TARGETS = ("q5_k", "nf4")  # the other formats have two points each
_MODEL_HELP = (
    "For decode, long_context and training: a GGUF file, or random weights in the shapes of llama-3-8b and others."
)
_CASE_HELP = "Only this case of one suite: an op of ops or jax, an architecture of models, or as its table names it."


def bench(
    context: typer.Context,
    suite: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Only these of {', '.join(SUITES)}.")] = None,
    format: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Weight formats, such as q5_k,nf4.")] = None,
    rows: Annotated[list[str] | None, typer.Option(metavar="M", help="Rows of x, such as 1,16.")] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="NxK", help="Weight shapes, such as 4096x4096.")] = None,
    case: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_CASE_HELP)] = None,
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Check and time these ops, not a suite.")] = None,
    backend: Annotated[str | None, typer.Option(metavar="FILE.py", help="Check your kernels, then time them.")] = None,
    plugin: Plugins = None,
    like: Annotated[str | None, typer.Option(metavar="sm_86", help="Run an older card's kernels on this one.")] = None,
    targets: Annotated[bool, typer.Option("--targets", help="Time the cases of the targets, and judge them.")] = False,
    ggml: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that holds libggml-cuda.so.")] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="FILE", help=_MODEL_HELP)] = None,
    llama_cpp: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that holds llama-bench.")] = None,
    counts: Annotated[bool, typer.Option("--metal-counts", help="Count the Metal kernels' work. No GPU.")] = False,
    llama_cpp_source: Annotated[Path | None, typer.Option(metavar="DIR", help="Count llama.cpp's too.")] = None,
    mlx_source: Annotated[Path | None, typer.Option(metavar="DIR", help="Count MLX's too.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also plot linear's speed by rows.")] = None,
) -> None:
    """Time the kernels beside their peers on this machine's GPU.

    Each result is checked before it is timed. An option that takes a list may be repeated, or hold commas.
    """
    plugins = load_plugins(plugin)
    suites, formats = choices("--suite", suite, SUITES), choices("--format", format, FORMATS)
    options = Options(formats, [*map(_rows, items(rows))], [_shape(text, formats) for text in items(shape)], ggml)
    if case and len(suites) != 1:
        refuse("--case names the cases of one suite, so it needs exactly one --suite.")
    options = replace(options, groups=case or ())
    if model or llama_cpp:
        options, suites = _for_decode(options, model or [], llama_cpp), suites or ["decode"]
    if targets and (suite or format or rows or shape):
        refuse("--targets has its own cases, so it takes no --suite, --format, --rows or --shape.")
    if (op or backend) and (suite or targets or ggml or plot):
        refuse("--op and --backend time ops and not suites, so they take no --suite, --targets, --ggml or --plot.")
    check_writable("--json", json)
    if counts and (suite or shape or op or backend or targets or ggml or model or llama_cpp or plot):
        refuse("--metal-counts takes only --format, --rows, --llama-cpp-source, --mlx-source and --json.")
    if counts:
        _count(options, llama_cpp_source, mlx_source, json)
        return
    if llama_cpp_source or mlx_source:
        refuse("--llama-cpp-source and --mlx-source need --metal-counts.")
    check_writable("--plot", plot)
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        refuse(f"--plot is {plot}, but must end in .png, .svg or .pdf.")
    if plot is not None and suites and "linear" not in suites:
        refuse("--plot draws the linear suite, which --suite leaves out.")

    device = _device([*suites, *(["linear"] if plot or targets or op or backend else [])])
    versions = _versions(ggml)
    if like is not None:
        context.with_resource(_as_older_card(like, suites, is_checked=bool(targets or op or backend)))
        versions["kernels for"] = like
    say(", ".join(f"{name} {version}" for name, version in versions.items()))
    if targets:
        jobs = jobs_for(TARGETS, ggml, llama_cpp)
        limits = _prepare(jobs)
    elif op or backend:
        jobs = checked_jobs(op, backend, options, plugins)
    else:
        usual = [name for name in SUITES if SUITES[name] == device and name not in ON_REQUEST]
        jobs = [Job(name, options) for name in suites or usual]
        for name in case or ():
            if name not in (known := jobs[0].cases()):
                refuse(f"--case is {name!r}, but the {suites[0]} suite has {'; '.join(known) or 'no named cases'}.")

    def judge(results: Sequence[Row]) -> list[verdicts.Verdict]:
        return [verdicts.judge(target, results, limits) for target in TARGETS]

    def save(results: Sequence[Row]) -> None:
        if json is not None:
            write_json(json, to_json(results, versions) | (verdicts.to_json(judge(results), limits) if targets else {}))

    results, all_ran = _run(jobs, save)
    if targets:
        console.print(verdicts.table(judge(results), limits))
    plotted = [row for row in results if row.op == "linear" and (not targets or row.format in PLOTTED_TARGETS)]
    if plot is not None and plotted:
        from lowbit.bench.plot import plot_linear

        with refusing_bad_input():
            plot_linear(plotted, versions["card"], plot)
    if not all_ran:
        raise typer.Exit(1)


def _count(options: Options, llama_cpp: Path | None, mlx: Path | None, json: Path | None) -> None:
    from lowbit.bench import metal_counts

    with refusing_bad_input(), error_console.status("Counting"):
        try:
            counts = list(metal_counts.run(metal_counts.implementations(llama_cpp, mlx), options.formats, options.rows))
        except (WrongResult, SyntaxError) as error:
            error_console.out(f"FAIL: {error}")
            raise typer.Exit(1) from None
    for counted in metal_counts.tables(counts):
        console.print(counted)
    say("These are counts, not speeds. Instructions, stack and registers are those of an NVIDIA GPU.")
    if json is not None:
        write_json(json, metal_counts.to_json(counts, _versions(None)))


def _device(suites: Sequence[str]) -> str:
    """This machine's kind of GPU, which all these suites must run on."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    if device is None:
        refuse("lowbit bench needs a GPU, and torch finds none. Interpreted and emulated kernels are not timed.")
    for name in suites:
        if SUITES[name] != device:
            refuse(f"the {name} suite runs on {SUITES[name]}, but this machine has {device}.")
    return device


def _as_older_card(name: str, suites: Sequence[str], is_checked: bool) -> AbstractContextManager[None]:
    if is_checked or not suites or "metal" in suites:
        refuse("--like needs a --suite for NVIDIA GPUs, and takes no --targets, --op or --backend.")
    from lowbit.triton_kernels.launch import CARDS, overriding

    older = {key: card for key, card in CARDS.items() if card.capability < 90}
    if name not in older:
        refuse(f"--like is {name!r}, but must be one of {', '.join(older)}.")
    return overriding(like=older[name])


def _versions(ggml: Path | None) -> dict[str, str]:
    from lowbit.bench import peer_ggml
    from lowbit.environment import environment

    with refusing_bad_input():
        return environment() | ({} if ggml is None else {"ggml": peer_ggml.load(ggml).ggml_version().decode()})


def _prepare(jobs: Sequence[Job]) -> Limits:
    """Compile the jobs' kernels, and measure the card's limits."""
    import torch

    from lowbit.bench import floors
    from lowbit.bench.compile_ahead import compile_ahead
    from lowbit.triton_kernels.launch import card

    with error_console.status("Compiling"):
        compile_ahead(card(torch.device(floors.DEVICE, 0)), [calls for job in jobs for calls in job.first_calls()])
        return floors.measure_limits()


def _run(jobs: Sequence[Job], save: Callable[[Sequence[Row]], None]) -> tuple[list[Row], bool]:
    """The results, which are saved after each job, and whether every job gave its own. One that fails gives none."""
    import torch

    torch.manual_seed(0)
    results: list[Row] = []
    all_ran = True
    for suite, its_jobs in itertools.groupby(jobs, lambda job: job.suite):
        first = len(results)
        for job in its_jobs:
            try:
                with error_console.status(f"Timing {suite}"):
                    results += list(job.run())
            except (WrongResult, torch.OutOfMemoryError) as error:
                error_console.out(f"FAIL {suite}: {error}")
                all_ran = False
            save(results)
        for op in dict.fromkeys(row.op for row in results[first:]):
            console.print(table([row for row in results[first:] if row.op == op]))
    return results, all_ran


def _for_decode(options: Options, models: list[str], llama_cpp: Path | None) -> Options:
    from lowbit.bench.made_up_models import MODELS
    from lowbit.bench.peer_llama_cpp import PROGRAMS

    for model in models:
        if model not in MODELS and not Path(model).is_file():
            refuse(f"--model is {model!r}, but must be a GGUF file or one of {', '.join(MODELS)}.")
    for program in PROGRAMS:
        if llama_cpp is not None and not (llama_cpp / program).is_file():
            refuse(f"--llama-cpp is {llama_cpp}, which does not hold {program}.")
    return replace(options, models=models, llama_cpp=llama_cpp)


def _rows(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_ROWS:
        refuse(f"--rows is {text!r}, but must be a number from 1 to {MAX_ROWS}.")
    return int(text)


def _shape(text: str, formats: list[str]) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})[x×]([0-9]{1,9})", text)
    if match is None or not 1 <= int(match[1]) * int(match[2]) <= MAX_WEIGHTS:
        refuse(f"--shape is {text!r}, but must be like 4096x4096, with at most 2^31 weights.")
    for format in (FORMATS[name] for name in formats or FORMATS):
        if not format.flat and int(match[2]) % format.block_size:
            refuse(f"--shape is {text}, but k must be a multiple of {format.block_size} for {format.name}.")
    return int(match[1]), int(match[2])
