"""What the subcommands share: consoles, and how a wrong call ends."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lowbit.printing import one_line

WRONG_CALL = 2
WIDEST_ROW = 300

Plugins = Annotated[
    list[str] | None, typer.Option(metavar="FILE.py", help="First import this file, which adds formats or ops.")
]

console = Console(highlight=False)
error_console = Console(highlight=False, stderr=True)


def printable(text: str) -> str:
    """Lines with their control characters spelt out. Text from a file must have been through `one_line` already."""
    return "\n".join(map(one_line, text.split("\n")))


def say(text: str) -> None:
    """Print text as it is: no markup, no wrapping."""
    console.out(printable(text))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: set[int]) -> None:
    if not rows:
        return
    columns = (Column(title, justify="right" if i in numeric else "left") for i, title in enumerate(headings))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(cell), overflow="fold") for cell in row))
    # Whatever the terminal's width, a row stays on one line, so that the output can be searched.
    Console(width=WIDEST_ROW).print(table, "")


def refuse(message: str) -> NoReturn:
    error_console.out(printable(f"error: {message}"))
    raise typer.Exit(WRONG_CALL)


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turn the library's errors about a file into one line and exit status 2."""
    try:
        yield
    except OSError as error:
        refuse(f"{one_line(error.filename)}: {error.strerror}" if error.filename else str(error))
    except ValueError as error:
        refuse(str(error))


def load_plugins(given: list[str] | None) -> list[str]:
    if not given:
        return []
    from lowbit.conformance.plugins import import_plugins

    with refusing_bad_input():
        import_plugins(given)
    return given


def items(given: list[str] | None) -> list[str]:
    """The values of an option that may be repeated or hold commas."""
    return [item.strip() for value in given or () for item in value.split(",")]


def choices(option: str, given: list[str] | None, valid: Collection[str]) -> list[str]:
    """The distinct `items` of an option, each of which must be valid."""
    names = [name.lower() for name in items(given)]
    for name in names:
        if name not in valid:
            own = " For one of your own, pass its file as --plugin." if option in ("--format", "--op") else ""
            refuse(f"{option} is {name!r}, but must be one of {', '.join(valid)}.{own}")
    return list(dict.fromkeys(names))


def check_writable(option: str, path: Path | None) -> None:
    """Refuse now, not after a long run."""
    if path is None:
        return
    if path.is_dir():
        refuse(f"{option} is {path}, which is a folder, but must be a file.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        refuse(f"{option} is {path}, but that cannot be written: its folder is missing or read-only.")


def write_json(path: Path, content: Any) -> None:
    with refusing_bad_input():
        path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")
