"""Plots and tables that look alike, and stay small in a saved notebook."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from lowbit.arrays import AnyArray, is_array, to_numpy


def panels(columns: int = 1, rows: int = 1, *, size: tuple[float, float] = (5.0, 3.4), **options: Any) -> Any:
    """The axes of a new figure, as `plt.subplots` gives them. `size` is in inches for each panel."""
    inches = (columns * size[0], rows * size[1])
    figure, axes = plt.subplots(rows, columns, figsize=inches, dpi=80, layout="constrained", **options)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
    return axes


def plot_lines(axes: Axes, x: AnyArray, lines: Mapping[str, AnyArray], **settings: Any) -> None:
    """One labelled line for each entry. Both scales are logarithmic unless `settings`, for `axes.set`, say not."""
    for label, y in lines.items():
        axes.plot(to_numpy(x), to_numpy(y), marker=".", label=label)
    axes.set(**{"xscale": "log", "yscale": "log"} | settings)
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small")


def print_table(rows: Mapping[Any, Mapping[Any, Any]], title: str = "") -> None:
    """Prints `rows[row][column]` as aligned text, with floats to four digits. `title` heads the rows' names."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[title, *map(str, columns)]]
    lines += [[str(name), *(_text(row.get(column, "")) for column in columns)] for name, row in rows.items()]
    first, *widths = (max(map(len, cells)) for cells in zip(*lines))
    for name, *cells in lines:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip())


def _text(value: Any) -> str:
    if is_array(value) and not value.shape:
        value = value.item()
    return f"{value:.4g}" if isinstance(value, float) else str(value)
