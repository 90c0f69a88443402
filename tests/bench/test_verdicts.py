import json

import pytest
from rich.console import Console

from lowbit.bench import verdicts
from lowbit.bench.results import OURS, Limits, Row
from lowbit.bench.targets import EAGER_LINEAR, TARGETS, Target

LIMITS = Limits(bytes_per_us=100, flops_per_us=1000)


def linear(format, shape, ours, nbytes=50, flops=0, host=20.0, **peers):
    times, hosts = {OURS: ours, **peers}, {OURS: host, "cuBLAS": 10.0}
    return Row("linear", f"{format}, 1 row", shape, times, hosts, nbytes, flops, format, 1)


def judge(rows, ratio, *peers, formats=("q5_k",), **options):
    return verdicts.judge(Target("linear", ratio, peers, formats, (1,), **options), rows, LIMITS)


UNEVEN = [linear("q5_k", "a", 1.0, ggml=0.5, cuBLAS=3.0), linear("q5_k", "b", 1.0, ggml=8.0, cuBLAS=2.0)]


def test_a_mean_can_be_met_while_one_shape_misses():
    mean, each = judge(UNEVEN, 1.9, "ggml", mean=True), judge(UNEVEN, 1, "ggml")
    assert (mean.status, mean.ratio) == ("met", pytest.approx(2))
    assert (each.status, each.ratio, each.worst) == ("missed", 0.5, "q5_k, 1 row, a")


def test_of_two_peers_the_faster_counts_in_each_shape():
    assert judge(UNEVEN, 1, "ggml", "cuBLAS", mean=True).ratio == pytest.approx(1)


def test_the_worst_format_decides():
    verdict = judge([*UNEVEN, linear("q4_0", "a", 1.0, ggml=1.5)], 1.6, "ggml", formats=("q5_k", "q4_0"), mean=True)
    assert (verdict.status, verdict.worst) == ("missed", "q4_0, 1 row")


@pytest.mark.parametrize(
    "verdict",
    [
        judge(UNEVEN, 0.1, "bitsandbytes"),
        judge(UNEVEN, 0.1, "cuBLAS", "bitsandbytes"),
        judge([*UNEVEN, linear("q5_k", "c", 1.0)], 0.1, "ggml", mean=True),
        judge(UNEVEN, 0.1, "ggml", formats=("q5_k", "q4_0")),
    ],
    ids=["the peer", "one of two peers", "the peer in one shape", "a format"],
)
def test_whatever_is_missing_leaves_a_target_not_measured(verdict):
    assert (verdict.status, verdict.ratio) == ("not measured", None)


def test_without_results_no_target_is_met():
    assert {verdicts.judge(target, [], LIMITS).status for target in TARGETS} == {"not measured"}


def test_decoding_with_a_cap_is_held_against_the_peer_without_one():
    target = Target("attention", 0.9, ("cuDNN",), ("decode", "decode, cap"), peer_kind="decode")
    plain = [Row("attention", "decode", shape, {OURS: us, "cuDNN": us}) for shape, us in (("a", 1.0), ("b", 10.0))]
    verdict = verdicts.judge(target, [*plain, Row("attention", "decode, cap", "b", {OURS: 12.5})], LIMITS)
    assert (verdict.status, verdict.ratio, verdict.worst) == ("missed", 0.8, "decode, cap, b")


def test_host_time_is_held_against_that_of_torchs_linear():
    target = Target("tail_rope", 1 / 1.5, (EAGER_LINEAR,), rows=(1,))
    rope = Row("tail_rope", "1 token", "a", {OURS: 1.0}, {OURS: 12.5}, batch=1)
    verdict = verdicts.judge(target, [*UNEVEN, rope], LIMITS)
    assert (verdict.status, verdict.ratio, verdict.share) == ("met", 0.8, None)
    assert verdicts.judge(target, [rope], LIMITS).status == "not measured"


@pytest.mark.parametrize(("flops", "share", "limit"), [(100, 0.25, "bandwidth"), (1800, 0.9, "FLOP")])
def test_the_share_is_of_the_nearer_limit(flops, share, limit):
    verdict = judge([linear("q5_k", "a", 2.0, flops=flops, ggml=2.0)], 1, "ggml")
    assert (verdict.share, verdict.limit) == (pytest.approx(share), limit)


def test_the_table_and_the_json_show_a_verdict():
    judged, console = [judge(UNEVEN, 2.5, "ggml", mean=True), judge([], 1, "cuBLAS")], Console(width=200, record=True)
    console.print(verdicts.table(judged, LIMITS))
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert "linear q5_k, rows 1, mean ggml 2.500× 2.000× missed q5_k, 1 row 50% bandwidth" in lines
    assert "linear q5_k, rows 1 cuBLAS 1.000× not measured" in lines
    saved = json.loads(json.dumps(verdicts.to_json(judged, LIMITS), allow_nan=False))
    assert [entry["status"] for entry in saved["targets"]] == ["missed", "not measured"]
