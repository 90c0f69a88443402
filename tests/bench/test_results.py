import json

import pytest
import torch
from rich.console import Console

from lowbit.bench.results import OURS, Row, WrongResult, mean_ratios, table, to_json
from lowbit.bench.timing import COLD_BYTES, copies_for, require_close

ROWS = [
    Row("linear", "q5_k, 1 row", "8×256", {OURS: 1.0, "ggml": 2.0, "other": 9.0}, {OURS: 20.0}, 2_000_000),
    Row("linear", "q5_k, 1 row", "16×256", {OURS: 2.0, "ggml": 16.0}),
]


def test_the_mean_is_geometric_and_only_over_peers_that_ran_every_shape():
    assert mean_ratios(ROWS) == {"ggml": pytest.approx(4)}


def test_the_table_shows_ratios_and_bandwidth():
    console = Console(width=200, record=True)
    console.print(table(ROWS))
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert "q5_k, 1 row 8×256 1.0 2.0 (2.00×) 9.0 (9.00×) 2.00 20" in lines
    assert "geometric mean 4.00×" in lines


def test_the_json_is_versioned_and_names_the_card():
    report = json.loads(json.dumps(to_json(ROWS, {"card": "H100"})))
    assert (report["version"], report["environment"]) == (1, {"card": "H100"})
    assert [Row(**row) for row in report["rows"]] == ROWS


@pytest.mark.parametrize("wrong", [1.2, float("nan"), float("inf")])
def test_one_wrong_element_is_not_timed(wrong):
    expected, result = torch.ones(1000), torch.ones(1000)
    require_close("kernel", result, expected, 0.1)
    result[7] = wrong
    with pytest.raises(WrongResult, match="kernel gave a wrong result"):
        require_close("kernel", result, expected, 0.1)


@pytest.mark.parametrize("nbytes", [600_000, 11_534_336, 2**30])
def test_a_rotation_is_larger_than_the_cache(nbytes):
    assert copies_for(nbytes) * nbytes >= COLD_BYTES
