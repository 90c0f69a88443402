import matplotlib

from lowbit.bench.plot import plot_linear
from lowbit.bench.results import OURS, Row


def test_each_format_gets_a_panel_with_its_own_peers(tmp_path):
    rows = [
        Row("linear", "", "8×256", {OURS: 1.0, peer: 2.0, "cuBLAS": 3.0}, format=format, batch=batch)
        for format, peer in (("q5_k", "ggml"), ("nf4", "bitsandbytes"))
        for batch in (16, 1)
    ]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_linear([*rows, Row("tail_rope", "", "", {OURS: 1.0})], "H100", tmp_path / "speed.svg")
    text = (tmp_path / "speed.svg").read_text(encoding="utf-8")
    labels = ("q5_k, 8×256", "nf4, 8×256", "ggml", "bitsandbytes", "cuBLAS")
    assert [text.count(f">{label}<") for label in labels] == [1, 1, 1, 1, 2]
