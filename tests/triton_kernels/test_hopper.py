"""The kernels that stage their weights, on a model of Hopper's instructions and compiled for it."""

import itertools
import re

import pytest
import torch

from lowbit import FORMATS
from lowbit import triton_kernels as tk
from lowbit.bench.weights import random_weights
from lowbit.conformance.packed import whole_blocks
from lowbit.triton_kernels.launch import H100, compile_only, overriding
from lowbit.triton_kernels.matmul import clustered, costs, staged
from lowbit.triton_kernels.ptx import cluster


def picked_columns(m, k, dtype):
    """Each row of x picks one column, so the result is that column of w, rounded once."""
    columns = torch.linspace(0, k - 1, m).long()
    return torch.eye(k, dtype=dtype)[columns], columns


@pytest.mark.parametrize("kernel", ["clustered", "staged"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_decoded_exactly_from_rows_that_end_anywhere(format, kernel):
    w = random_weights(format, (19, whole_blocks(format, 288)), "cpu")
    x, columns = picked_columns(17, w.shape[1], torch.bfloat16)
    with overriding(kernel=kernel):
        assert torch.equal(tk.linear(x, w), tk.dequantize(w, torch.bfloat16).T[columns])


@pytest.mark.parametrize("n", range(1, 9))
def test_a_tensor_may_end_on_any_word_of_a_16_byte_chunk(n):
    w = random_weights("q4_0", (n, 32), "cpu")
    x, columns = picked_columns(32, 32, torch.float16)
    assert torch.equal(tk.linear(x, w), tk.dequantize(w, torch.float16).T[columns])


@pytest.mark.parametrize(
    ("format", "m", "n", "tile", "splits"),
    [
        ("q5_k", 17, 5, (32, 64), 1),
        ("q4_0", 70, 5, (64, 64), 4),
        ("q6_k", 130, 5, (128, 64), 3),
        ("q5_k", 130, 130, (128, 128), 1),
        ("nf4", 200, 130, (192, 128), 1),
        ("q8_0", 256, 5, (256, 128), 2),
    ],
)
def test_rings_wrap_ctas_persist_and_splits_are_added(monkeypatch, format, m, n, tile, splits):
    monkeypatch.setattr(costs, "estimates", lambda _: [costs.Estimate(0, "staged", *tile, splits)])
    w = random_weights(format, (n, 1024), "cpu")
    x, columns = picked_columns(m, 1024, torch.float16)
    with overriding(weights=2**26):
        assert torch.equal(tk.linear(x, w), tk.dequantize(w, torch.float16).T[columns])


@pytest.mark.parametrize(
    ("format", "m", "n", "k", "tile"),
    [
        ("q4_k", 150, 5, 1280, (160, 128)),  # one tile, cut twice
        ("nf4", 130, 130, 768, (128, 128)),  # four tiles on three CTAs
        ("q4_0", 17, 400, 512, (128, 64)),  # a whole turn comes first
        ("q8_0", 40, 70, 1824, (64, 64)),  # units of two spans, and a last one of two and a half
    ],
)
def test_stream_k_covers_every_span_once(monkeypatch, format, m, n, k, tile):
    monkeypatch.setattr(costs, "estimates", lambda _: [costs.Estimate(0, "staged", *tile, streams=True)])
    w, (x, columns) = random_weights(format, (n, k), "cpu"), picked_columns(m, k, torch.float16)
    with overriding(weights=2**26):
        assert torch.equal(tk.linear(x, w), tk.dequantize(w, torch.float16).T[columns])


@pytest.mark.parametrize("kernel", ["clustered", "staged", "tiled"])
@pytest.mark.parametrize("format", ["fp8_channel", "nvfp4_global"])
def test_a_small_row_scale_makes_no_weight_subnormal(format, kernel):
    w = random_weights(format, (19, 256), "cpu")
    w.arrays[w.declaration.side_arrays["scale"].name].mul_(2**-14)
    x, columns = picked_columns(17, 256, torch.float16)
    with overriding(kernel=kernel):
        assert torch.equal(tk.linear(2**12 * x, w), (2**12 * tk.dequantize(w)).half().T[columns])


def test_an_experts_last_tile_shrinks_to_fit():
    w, counts = random_weights("q4_0", (3, 8, 288), "cpu"), torch.tensor([161, 32, 65, 3])
    experts = torch.arange(4).repeat_interleave(counts)[torch.randperm(261, generator=torch.manual_seed(0))]
    x, columns = picked_columns(261, 288, torch.bfloat16)
    decoded = torch.cat([tk.dequantize(w, torch.bfloat16), torch.zeros(1, 8, 288, dtype=torch.bfloat16)])
    assert torch.equal(tk.expert_linear(x, w, experts[:, None])[:, 0], decoded[experts, :, columns])


@pytest.mark.parametrize("pitch", [48, 144, 272, 528])
def test_every_estimate_is_of_a_kernel_that_fits(pitch):
    for m, n, k in itertools.product((17, 300, 5000), (1, 4096, 2**17), (32, 4096)):
        found = [each for each in costs.estimates(costs.Product(H100, m, n, k, pitch, 1)) if each.kernel == "staged"]
        assert found
        for _, _, tokens, rows, splits, _ in found:
            assert staged.shared_bytes(staged.tile_for(90, tokens, rows), tokens, rows, pitch) <= H100.shared_memory
            assert splits <= min(-(-k // 256), cluster.MAX_SUMS)


@pytest.mark.parametrize(
    ("format", "m", "k", "split"),
    [
        ("q5_k", 16, 1024, (1, 1)),
        ("q6_k", 5, 1280, (1, 3)),
        ("nf4", 11, 1824, (2, 2)),
        ("q4_0", 2, 1056, (4, 2)),
        ("q1_0", 16, 512, (1, 2)),
    ],
)
def test_slices_and_clusters_cover_k_however_it_divides(monkeypatch, format, m, k, split):
    monkeypatch.setattr(clustered, "_divide", lambda *_: clustered.Division(0, *split))
    w, x = random_weights(format, (70, k), "cpu"), torch.randn(m, k).half()
    expected = x.float() @ tk.dequantize(w, torch.float16).float().T
    torch.testing.assert_close(tk.linear(x, w).float(), expected, rtol=0, atol=2**-10 * expected.abs().max())


@pytest.mark.parametrize(("format", "dtype"), [("q4_k", torch.bfloat16), ("q5_k", torch.float16)])
def test_eight_tokens_multiply_the_codes_and_round_no_weight(format, dtype):
    w, x = random_weights(format, (70, 1024), "cpu"), torch.randn(8, 1024).to(dtype)
    expected = x.double() @ tk.dequantize(w).double().T
    with overriding(kernel="clustered"):
        y = tk.linear(x, w)
    torch.testing.assert_close(
        y.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=2**-17 * expected.abs().max()
    )


@pytest.mark.parametrize("slices_per_sm", [1, 3, 4])
def test_no_slice_or_cta_of_a_cluster_is_left_without_a_span(slices_per_sm):
    for tiles, spans in itertools.product((1, 9, 33, 64, 500), range(1, 60)):
        _, slices, splits = clustered._divide(tiles, spans, 4, slices_per_sm, H100.sms)
        assert slices <= slices_per_sm
        assert 1 <= slices * splits <= min(spans, cluster.MAX_SUMS)


@pytest.mark.parametrize("format", ["q5_k", "nf4"])
def test_a_clustered_kernel_loads_nothing_before_the_previous_kernel_is_done(format):
    w, experts = random_weights(format, (2, 64, 512), "cpu"), torch.zeros(9, 2, dtype=torch.int32)
    with compile_only(H100) as kernels:
        tk.expert_linear(torch.empty(9, 512, dtype=torch.bfloat16), w, experts)
    before, after = kernels[-1].asm["sass"].split("ACQBULK")
    assert "LDG" not in before
    assert "LDG" in after
    assert "MEMBAR.ALL.GPU" not in after


@pytest.mark.parametrize(("format", "m", "k"), [("q3_k", 1, 2304), ("q4_0", 2, 1056)])
def test_few_rows_are_staged_too(format, m, k):
    w, x = random_weights(format, (17, k), "cpu"), torch.randn(m, k).half()
    expected = x.float() @ tk.dequantize(w).T
    with overriding(kernel="few_rows"):
        y = tk.linear(x, w)
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=2**-10 * expected.abs().max())


def test_an_absent_expert_is_not_read():
    w, experts = random_weights("nf4", (2, 8, 64), "cpu"), torch.tensor([[1, 2**30]] * 5)
    x, columns = picked_columns(5, 64, torch.bfloat16)
    expected = tk.dequantize(w, torch.bfloat16)[1].T[columns]
    assert torch.equal(tk.expert_linear(x, w, experts), torch.stack([expected, torch.zeros_like(expected)], 1))


def test_the_experts_kernel_fits_overlaps_its_wgmmas_and_moves_no_weight_or_mask():
    w, experts = random_weights("q8_0", (2, 65, 96), "cpu"), torch.zeros(20, 2, dtype=torch.int32)
    with compile_only(H100) as kernels:
        tk.expert_linear(torch.empty(20, 96, dtype=torch.bfloat16), w, experts)
    assert kernels[-1].metadata.shared <= H100.shared_memory
    sass = kernels[-1].asm["sass"]
    loop = sass[sass.index("HGMMA") : sass.rindex("HGMMA")]
    assert (sass.count("HGMMA"), loop.count("WARPGROUP.DEPBAR")) == (16, 3)
    assert not re.search(r"\b(STS|BAR|SHFL)\b", loop)
    # Triton 3.6 converts masks wrongly.
    assert not re.findall(r"convert_layout.*xi1,", kernels[-1].asm["ttgir"])
