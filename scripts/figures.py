"""Writes the manual's tables of figures from docs/reference/figures.json.

    python scripts/figures.py               rewrites the tables
    python scripts/figures.py REPORT...     first makes that file from reports of `lowbit bench --json` and cpu_times.py

Where reports share a case, the last one counts, so naming figures.json first keeps the cases that the others lack.
A table stands below a line such as `<!-- figures: linear -->`, which names one of the functions here.
"""

import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lowbit.bench.results import OURS, Row

ROOT = Path(__file__).parents[1]
FIGURES = ROOT / "docs/reference/figures.json"
PAGES = (ROOT / "README.md", ROOT / "docs/reference/performance.md")
MARKED = re.compile(r"^(<!-- figures: (\w+) -->\n)(?:\n(?:\|.*\n)+)?", re.M)
FOR_CARD = " for "  # between a row's op and the card of `lowbit bench --like`
KEPT_FIELDS = ("op", "group", "shape", "device_us", "format", "batch")

HEADLINE_MODEL, USUAL_SHAPE = "llama-3-8b", "14336×4096"
RATIO, TIME, COUNT = "{:.2f}", "{:,.1f}", "{:,.0f}"


class Cell(NamedTuple):
    """Several values in one place give their geometric mean."""

    line: str
    column: str
    value: float
    style: str = RATIO


Table = Callable[[Sequence[Row]], Iterator[Cell]]
TABLES: dict[str, tuple[str, Table]] = {}


def table(corner: str) -> Callable[[Table], Table]:
    return lambda cells: TABLES.setdefault(cells.__name__, (corner, cells))[1]


def of(rows: Sequence[Row], *ops: str) -> list[Row]:
    return [row for op in ops for row in rows if row.op == op]


def beside(row: Row, line: str, column: str, *peers: str) -> Iterator[Cell]:
    """The time of the fastest of these peers over ours, if any ran."""
    if times := [row.device_us[peer] for peer in peers if peer in row.device_us]:
        yield Cell(line, column, min(times) / row.device_us[OURS])


def with_peers(row: Row, line: str) -> Iterator[Cell]:
    yield Cell(line, "µs", row.device_us[OURS], TIME)
    for peer in list(row.device_us)[1:]:
        yield from beside(row, line, peer, peer)


def last_number(text: str) -> int:
    return int(re.findall(r"\d+", text)[-1])


def steps_then_prompts(rows: Sequence[Row]) -> list[Row]:
    return sorted(of(rows, "decode"), key=lambda row: (row.shape != HEADLINE_MODEL, row.shape, "prompt" in row.group))


@table("Llama 3 8B in Q4_K_M, on an H100")
def generate_headline(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in steps_then_prompts(rows):
        if row.shape == HEADLINE_MODEL and "llama.cpp" in row.device_us:
            case = row.group.removeprefix("step, ")
            yield Cell("`generate`, tokens/s", case, last_number(case) * 1e6 / row.device_us[OURS], COUNT)
            yield from beside(row, "times as fast as llama.cpp", case, "llama.cpp")


@table("rows of `x`")
def linear_headline(rows: Sequence[Row]) -> Iterator[Cell]:
    lines = {
        "the fastest of Humming, Machete and Marlin": ("q4_k,", "fastest peer"),
        "dense bfloat16": ("q4_k,", "dense"),
        "dense bfloat16, with our [FP8 activations](docs/reference/ops.md#fp8-activations)": ("q4_k in FP8", "dense"),
    }
    for line, (ours, peer) in lines.items():
        for row in of(rows, "4-bit linear"):
            if row.group.startswith(ours):
                yield from beside(row, line, str(last_number(row.group)), peer)


@table("model and case")
def generate(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in steps_then_prompts(rows) + of(rows, "long_context"):
        if "sampling" in row.group and row.shape != HEADLINE_MODEL:
            continue
        tokens = last_number(row.group if row.op == "decode" else row.shape.rpartition("×")[0])
        line = f"{row.shape}, {row.group.removeprefix('step, ')}"
        yield from (Cell(line, side, tokens * 1e6 / us, COUNT) for side, us in row.device_us.items())
        yield from beside(row, line, "ratio", "llama.cpp")


@table("model")
def models(rows: Sequence[Row]) -> Iterator[Cell]:
    for task in ("prompt", "generate", "training"):
        for row in of(rows, "models"):
            if row.group == task:
                yield from beside(row, row.shape, task, "dense")


@table("task")
def tasks(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "training", "models"):
        if row.group not in ("prompt", "generate", "training"):
            line = f"{row.shape}, {'training on ' * (row.op == 'training')}{row.group}"
            yield Cell(line, "ms", row.device_us[OURS] / 1e3, COUNT)
            yield from beside(row, line, "dense", "dense")


@table("rows of `x`")
def linear(rows: Sequence[Row]) -> Iterator[Cell]:
    for peer, name in {"fastest peer": "the fastest of them", "dense": "dense bfloat16", OURS: ""}.items():
        for row in sorted(of(rows, "4-bit linear"), key=lambda row: "FP8" in row.group):
            ours, column = re.sub(r"^\w+", r"`\g<0>`", row.group.partition(",")[0]), str(last_number(row.group))
            if peer == OURS and (ours, row.shape) == ("`q4_k`", USUAL_SHAPE):
                yield Cell(f"{ours} at {row.shape}, µs", column, row.device_us[OURS], TIME)
            elif peer == "dense" or (peer != OURS and "FP8" not in ours):
                yield from beside(row, f"{ours} against {name}", column, peer)


@table("format")
def formats(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "linear"):
        if row.shape == USUAL_SHAPE:
            line, case = f"`{row.format}`", row.group.partition(", ")[2]
            yield Cell(line, f"{case}: µs", row.device_us[OURS], TIME)
            yield from beside(row, line, f"{case}: cuBLAS", "cuBLAS")
            yield from beside(row, line, f"{case}: own library", "ggml", "bitsandbytes")


@table("format and n×k, by rows of `x`")
def shapes(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "linear"):
        if row.shape != USUAL_SHAPE:
            yield from beside(row, f"`{row.format}` {row.shape}", str(row.batch), "cuBLAS")


@table("case")
def experts(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "4-bit experts"):
        yield from with_peers(row, row.group)


@table("case; batch × keys, heads / KV heads × dim")
def attention(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "attention"):
        yield from with_peers(row, f"{row.group}; {row.shape}")


@table("cache; batch × keys, heads / KV heads × dim")
def cache(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "paged_attention"):
        yield from with_peers(row, f"{row.group}; {row.shape}")


@table("kernels for")
def other_cards(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in sorted(rows, key=lambda row: row.op.startswith("attention")):
        op, _, card = row.op.partition(FOR_CARD)
        if card:
            column = row.group.partition(", ")[2] if op == "linear" else f"{row.group} attention"
            yield from beside(row, card, column, "cuBLAS", "cuDNN")


@table("call")
def ops(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "eager torch"):
        if row.batch == 3:
            yield Cell(f"`{row.group}`", "eager, 3: µs", row.device_us[OURS], COUNT)
    for row in of(rows, "eager torch", "compiled torch", "CUDA graph"):
        yield from beside(row, f"`{row.group}`", f"{row.op.removesuffix(' torch')}, {row.batch}", "torch")


@table("op")
def jax_ops(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "eager JAX", "jitted JAX"):
        yield from beside(row, f"`{row.group}`", f"{row.op.removesuffix(' JAX')}, {row.batch}", "jax.numpy")


@table("one layer of the chain")
def jax_chain(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "linear in JAX"):
        yield from with_peers(row, row.group)


@table("call")
def cpu(rows: Sequence[Row]) -> Iterator[Cell]:
    for row in of(rows, "cpu"):
        _, peer = row.device_us
        line = f"{row.group}, beside {peer}"
        yield Cell(line, "s", row.device_us[OURS] / 1e6)
        yield from beside(row, line, "ratio", peer)


def render(name: str, rows: Sequence[Row]) -> str:
    corner, cells = TABLES[name]
    places: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells(rows):
        places[cell.line, cell.column].append(cell)
    if not places:
        sys.exit(f"The reports hold no figures for the table {name!r}.")
    texts = {
        place: each[0].style.format(statistics.geometric_mean(cell.value for cell in each))
        for place, each in places.items()
    }
    lines = dict.fromkeys(line for line, _ in places)
    fullest_first = sorted(lines, key=lambda line: -sum(line == place[0] for place in places))
    columns = list(dict.fromkeys(column for line in fullest_first for own, column in places if own == line))
    body = ([line, *(texts.get((line, column), "") for column in columns)] for line in lines)
    return "".join(
        f"| {' | '.join(each)} |\n" for each in ([corner, *columns], ["---", *["---:"] * len(columns)], *body)
    )


def rewritten(page: Path) -> str:
    rows = [Row(**row) for row in json.loads(FIGURES.read_text(encoding="utf-8"))["rows"]]
    return MARKED.sub(lambda found: f"{found[1]}\n{render(found[2], rows)}", page.read_text(encoding="utf-8"))


def merge(paths: Sequence[str]) -> str:
    """One report, with a line for each row and only what the tables need."""
    reports, rows = [json.loads(Path(path).read_text(encoding="utf-8")) for path in paths], {}
    for report in reports:
        card = report["environment"].pop("kernels for", None)
        for row in report["rows"]:
            kept = {field: row[field] for field in KEPT_FIELDS if row.get(field)}
            kept["op"] += FOR_CARD + card if card else ""
            kept["device_us"] = {side: round(us, 2) for side, us in row["device_us"].items()}
            rows[kept["op"], row["group"], str(row.get("batch", 0)), row["shape"]] = kept
    environment = {name: version for report in reports for name, version in report["environment"].items()}
    head = {"kind": reports[-1]["kind"], "version": reports[-1]["version"], "environment": environment}
    lines = ",\n".join(json.dumps(rows[key], ensure_ascii=False) for key in sorted(rows, key=numbers_by_value))
    return f'{json.dumps(head).removesuffix("}")}, "rows": [\n{lines}\n]}}\n'


def numbers_by_value(key: Sequence[str]) -> list[Any]:
    return [[int(part) if part.isdigit() else part for part in re.split(r"(\d+)", text)] for text in key]


if __name__ == "__main__":
    if sys.argv[1:]:
        FIGURES.write_text(merge(sys.argv[1:]), encoding="utf-8")
    for page in PAGES:
        page.write_text(rewritten(page), encoding="utf-8")
