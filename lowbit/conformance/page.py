"""A report as one HTML page that needs no other file."""

import base64
import io
import math
from collections import defaultdict

import jinja2
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lowbit.arrays import FLOATS
from lowbit.conformance.report import FORMAT_VERSION, Report, tally
from lowbit.conformance.runner import Outcome
from lowbit.conformance.verdict import ErrorMap
from lowbit.environment import environment

SMALLEST_SHARE, LARGEST_SHARE = 1e-3, 1e3  # the ends of a plot's axis
MAP_COLOURS = ("#dafbe1", "#cf222e", "#6639ba")  # right, wrong, and a wrong NaN or Inf

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lowbit.conformance", ""), autoescape=True, undefined=jinja2.StrictUndefined
)


def to_html(report: Report) -> str:
    ops = list(dict.fromkeys(outcome.op for outcome in report.outcomes))
    cells = defaultdict[tuple[str, str, str], list[Outcome]](list)
    for outcome in report.outcomes:
        cells[outcome.op, outcome.backend, outcome.dtype].append(outcome)
    first_lead = {(lead.op, lead.backend): number for number, lead in reversed(list(enumerate(report.leads)))}
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        version=FORMAT_VERSION,
        environment=environment(),
        ops=ops,
        dtypes=FLOATS,
        cells={key: tally(outcomes) for key, outcomes in cells.items()},
        first_lead=first_lead,
        maps=[lead.errors and _error_map(lead.errors) for lead in report.leads],
        colours=MAP_COLOURS,
        plots={name: _plot(ops, [o for o in report.outcomes if o.backend == name]) for name in report.backends},
    )


def _error_map(errors: ErrorMap) -> str:
    *leading, columns = errors.shape or (1,)
    rows, cells = math.prod(leading), [list(map(int, row)) for row in errors.cells]
    figure = Figure((5.2, min(1.2 + 0.2 * rows, 3.4)), dpi=160, layout="constrained")
    axes, extent = figure.subplots(), (-0.5, columns - 0.5, rows - 0.5, -0.5)
    axes.imshow(
        cells, ListedColormap(MAP_COLOURS), vmin=0, vmax=2, aspect="auto", interpolation="nearest", extent=extent
    )
    axes.set(xlabel="last axis", ylabel="other axes")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    return _png(figure)


def _png(figure: Figure) -> str:
    """In base64."""
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return base64.b64encode(image.getvalue()).decode()


def _plot(ops: list[str], outcomes: list[Outcome]) -> str:
    """Each case's largest error as a share of its bound."""
    figure = Figure((5.2, 1.1 + 0.3 * len(ops)), dpi=160, layout="constrained")
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    for status, colour, marker in (("passed", "#1a7f37", "."), ("failed", "#cf222e", "x")):
        shown = [outcome for outcome in outcomes if outcome.status == status and outcome.elements]
        # A NaN in the wrong place has no size, and a miss of an exact value may be under one rounding.
        shares = [LARGEST_SHARE if outcome.failure and outcome.error <= 1 else outcome.error for outcome in shown]
        rows = np.array([ops.index(outcome.op) for outcome in shown]) + jitter.uniform(-0.3, 0.3, len(shown))
        axes.scatter(np.clip(shares, SMALLEST_SHARE, LARGEST_SHARE), rows, 16, colour, marker=marker, alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(SMALLEST_SHARE / 2, LARGEST_SHARE * 2), ylim=(len(ops) - 0.5, -0.5))
    axes.set_xlabel("largest error ÷ bound")
    axes.set_yticks(range(len(ops)), ops)
    return _png(figure)
