"""The counts benchmark, and that our kernels stay as lean as llama.cpp's, whose figures are from ggml 0.25.3."""

import json

import pytest
import torch
from typer.testing import CliRunner

from lowbit import metal_kernels as mk
from lowbit.bench import metal_counts, metal_mlx
from lowbit.bench.results import WrongResult
from lowbit.bench.weights import random_weights
from lowbit.cli import app

pytest.importorskip("triton", reason="ptxas comes from its wheel")

OURS = metal_counts.implementations(None, None)


def bench(*options):
    return CliRunner().invoke(app, ["bench", *map(str, options)], catch_exceptions=False)


def test_one_row_takes_no_stack_and_no_more_instructions_than_llama_cpp(tmp_path):
    limits = {"q4_0": 5.0, "q2_k": 5.37, "q4_k": 6.14, "mxfp4": 5.66}
    result = bench("--metal-counts", "--rows", 1, "--format", ",".join(limits), "--json", tmp_path / "counts.json")
    assert result.exit_code == 0 and "not speeds" in result.output
    figures = {row["case"]: row["figures"] for row in json.loads((tmp_path / "counts.json").read_text())["counts"]}
    for format, limit in limits.items():
        assert 2 < figures[format]["instructions per weight"] <= limit and figures[format]["stack bytes"] == 0


def test_a_format_with_reordered_columns_is_counted_by_its_matmul():
    (count,) = metal_counts.run(OURS, ["uint3_g32_actorder"], [1])
    assert count.figures["instructions per weight"] > 2


def test_more_rows_move_no_more_than_llama_cpp():
    two, sixteen, tile = (count.figures for count in metal_counts.run(OURS, ["q4_k"], [2, 16, 32]))
    assert 2.5 < two["bytes loaded per weight"] <= 10 and sixteen["bytes loaded per weight"] <= 3.69
    assert 0 < tile["threadgroup bytes per weight"] <= 9 and tile["threadgroup memory"] <= 6144


def test_attention_takes_no_stack_splits_long_contexts_and_has_few_barriers():
    (decoding,), (prefill,) = (metal_counts._attention(OURS, *lengths) for lengths in ((1, 1024), (32, 256)))
    assert decoding.figures["stack bytes"] == prefill.figures["stack bytes"] == 0
    assert decoding.figures["threadgroups"] > 1 and 0 < prefill.figures["barriers per tile"] <= 6


def test_a_wrong_result_is_not_counted(monkeypatch):
    monkeypatch.setattr(metal_counts.Lowbit, "linear", staticmethod(lambda x, w: -mk.linear(x, w)))
    with pytest.raises(WrongResult, match="linear in q4_0"):
        list(metal_counts.run(OURS, ["q4_0"], [1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metal-counts", "--llama-cpp-source"], "must be llama.cpp's source"),
        (["--metal-counts", "--mlx-source"], "must be MLX's package"),
        (["--metal-counts", "--ggml"], "takes only"),
        (["--mlx-source"], "need --metal-counts"),
    ],
)
def test_a_wrong_call_is_refused(options, message, tmp_path):
    result = bench(*options, tmp_path)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize("format", ["q4_1", "q5_0", "q8_0"])
def test_weights_keep_their_values_in_mlxs_layout(format):
    w = random_weights(format, (2, 64), "cpu")
    packed, scales, biases = metal_mlx.repacked(w, torch.float32)
    places = torch.arange(w.declaration.values.width)
    codes = ((packed[:, None] >> torch.arange(8) & 1).view(4, 32, -1) << places).sum(-1)
    assert (codes * scales + biases).view(2, 64).equal(mk.dequantize(w))
