"""Speed against the rows of x."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from lowbit.arrays import cdiv
from lowbit.bench.results import OURS, Row

BASELINE = "cuBLAS"
COLOURS = {OURS: "C3", "ggml": "C0", "bitsandbytes": "C2", BASELINE: "0.5"}
MOST_PANELS_ACROSS = 4


def plot_linear(rows: Sequence[Row], title: str, path: Path) -> None:
    """One panel for each format and shape of `linear`, with speeds relative to dense bfloat16."""
    panels = defaultdict(list)
    for row in sorted((row for row in rows if row.op == "linear"), key=lambda row: row.batch):
        panels[f"{row.format}, {row.shape}"].append(row)
    across = min(len(panels), MOST_PANELS_ACROSS)
    down = cdiv(len(panels), across)
    figure = Figure(figsize=(4.6 * across, 3.4 * down), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for index, (name, points) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, index, title=name, xlabel="rows of x", ylabel="speed / dense bf16")
        for peer in (peer for peer in COLOURS if peer in points[0].device_us):
            speeds = [row.device_us[BASELINE] / row.device_us[peer] for row in points]
            axes.plot([row.batch for row in points], speeds, marker=".", color=COLOURS[peer], label=peer)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)
