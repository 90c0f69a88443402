"""`lowbit bench`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from lowbit.bench import SUITES, device_of, run_suite
from lowbit.bench.results import Options, Row, WrongResult, table, to_json
from lowbit.cli.common import (
    check_writable,
    choices,
    console,
    error_console,
    items,
    refuse,
    refusing_bad_input,
    say,
    write_json,
)
from lowbit.formats import BLOCK_FORMATS, FORMATS

MAX_ROWS, MAX_WEIGHTS = 65536, 2**31


def bench(
    suite: Annotated[list[str] | None, typer.Option(help=f"Only these of {', '.join(SUITES)}.")] = None,
    format: Annotated[list[str] | None, typer.Option(help="Weight formats. Repeat an option or use commas.")] = None,
    rows: Annotated[list[str] | None, typer.Option(metavar="M", help="Rows of x, such as 1,16.")] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="NxK", help="Weight shapes, such as 4096x4096.")] = None,
    ggml: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that holds libggml-cuda.so.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results as JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also plot linear's speed by rows.")] = None,
) -> None:
    """Time the kernels beside their peers on this machine's GPU. Each result is checked before it is timed."""
    suites, formats = choices("--suite", suite, SUITES), choices("--format", format, FORMATS)
    options = Options(formats, [*map(_rows, items(rows))], [_shape(text, formats) for text in items(shape)], ggml)
    check_writable("--json", json)
    check_writable("--plot", plot)
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        refuse(f"--plot is {plot}, but must end in .png, .svg or .pdf.")
    if plot is not None and suites and "linear" not in suites:
        refuse("--plot draws the linear suite, which --suite leaves out.")

    import torch

    from lowbit.bench import peer_ggml
    from lowbit.bench.plot import plot_linear
    from lowbit.environment import environment

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
    if device is None:
        refuse("lowbit bench needs a GPU, and torch finds none. Interpreted and emulated kernels are not timed.")
    for name in [*suites, *(["linear"] if plot else [])]:
        if device_of(name) != device:
            refuse(f"the {name} suite runs on {device_of(name)}, but this machine has {device}.")
    versions = environment()
    if ggml is not None:
        with refusing_bad_input():
            versions["ggml"] = peer_ggml.load(ggml).ggml_version().decode()
    say(", ".join(f"{name} {version}" for name, version in versions.items()))

    torch.manual_seed(0)
    results: list[Row] = []
    try:
        for name in suites or [name for name in SUITES if device_of(name) == device]:
            first = len(results)
            with error_console.status(f"Timing {name}"):
                results.extend(run_suite(name, options))
            for op in dict.fromkeys(row.op for row in results[first:]):
                console.print(table([row for row in results[first:] if row.op == op]))
    except WrongResult as wrong:
        error_console.out(f"FAIL: {wrong}")
        raise typer.Exit(1) from None
    finally:
        if json is not None:
            write_json(json, to_json(results, versions))
    if plot is not None:
        with refusing_bad_input():
            plot_linear(results, versions["card"], plot)


def _rows(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_ROWS:
        refuse(f"--rows is {text!r}, but must be a number from 1 to {MAX_ROWS}.")
    return int(text)


def _shape(text: str, formats: list[str]) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})[x×]([0-9]{1,9})", text)
    if match is None or not 1 <= int(match[1]) * int(match[2]) <= MAX_WEIGHTS:
        refuse(f"--shape is {text!r}, but must be like 4096x4096, with at most 2^31 weights.")
    for format in BLOCK_FORMATS.values():
        if (format.name in formats or not formats) and int(match[2]) % format.block_size:
            refuse(f"--shape is {text}, but k must be a multiple of {format.block_size} for {format.name}.")
    return int(match[1]), int(match[2])
