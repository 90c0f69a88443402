"""A kernel that refuses most cases still gets its share, or does not pass."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lowbit.conformance import Unsupported, conform, redraws
from lowbit.conformance.backends import load_backend
from lowbit.conformance.mutants.kernels import attention, dequantize, fusions, linear, softmax_topk
from lowbit.conformance.ops import OPS
from lowbit.conformance.profiles import RELAXATIONS, drawn_cases, share
from lowbit.conformance.runner import check


def plain_nf4(fault):
    def kernel(w, out_dtype, rows=None):
        if w.format != "nf4" or w.nested_block_size or rows is not None:
            raise Unsupported("only whole nf4 tensors with plain scales")
        return dequantize.dequantize(fault(w), out_dtype)

    return SimpleNamespace(ARRAYS="numpy", dequantize=kernel)


@pytest.mark.parametrize(
    ("fault", "passes"),
    [(lambda w: w, True), (lambda w: w.map(lambda x: abs(x) if x is w.arrays["absmax"] else x), False)],
    ids=["right", "drops the sign of a scale"],
)
def test_the_formats_that_a_kernel_supports_share_the_cases_of_the_others(fault, passes):
    report = conform(plain_nf4(fault), format=["q4_0", "q8_0", "nf4", "fp4"])
    assert sum(outcome.status != "skipped" for outcome in report.outcomes) == share("quick", "dequantize", 1)
    assert report.passed == passes


def test_a_kernel_for_whole_tiles_and_no_options_gets_cases():
    def kernel(q, k, v, **options):
        is_plain = q.shape == k.shape == v.shape and all(x.flags.c_contiguous for x in (q, k, v))
        if not is_plain or q.shape[1] % 128 or any(option is not None for option in options.values()):
            raise Unsupported("only causal self-attention in whole tiles")
        return attention.attention(q, k=k, v=v)

    report = conform(SimpleNamespace(ARRAYS="numpy", attention=kernel), cases=3)
    assert report.summary() == "PASS: 3 passed, 0 failed, 3 skipped"


def test_a_kernel_that_lacks_an_option_still_meets_strided_inputs():
    def kernel(gate, up, activation="silu"):
        if activation != "silu":
            raise Unsupported("only silu")
        ignoring_strides = (np.lib.stride_tricks.as_strided(x, strides=x.copy().strides) for x in (gate, up))
        return fusions.gated_activation(*ignoring_strides, activation)

    report = conform(SimpleNamespace(ARRAYS="numpy", gated_activation=kernel), cases=6)
    assert any("made plainer" in outcome.label for outcome in report.failures)


def test_too_few_accepted_cases_are_no_pass(monkeypatch):
    monkeypatch.setattr(redraws, "TRIES", 2)
    seen = {}

    def kernel(logits, **options):
        if not logits.size or seen.setdefault("bytes", logits.tobytes()) != logits.tobytes():
            raise Unsupported("one is enough")
        return softmax_topk.softmax_topk(logits, **options)

    report = conform(SimpleNamespace(ARRAYS="numpy", softmax_topk=kernel), cases=4, seed=1)
    assert report.summary().startswith("FAIL: too little was checked")
    assert report.shortfalls == ["kernels accepts too few cases of softmax_topk: 1 were found, and 2 are needed."]


def test_an_op_that_refuses_everything_is_not_hidden_by_one_that_passes(monkeypatch):
    monkeypatch.setattr(redraws, "PROBES", 1)

    def refuses(**_):
        raise Unsupported

    kernels = SimpleNamespace(ARRAYS="numpy", dequantize=refuses, softmax_topk=softmax_topk.softmax_topk)
    report = conform(kernels, cases=2)
    assert (report.passed, report.shortfalls) == (False, ["kernels accepts no case of dequantize, in any format."])


@pytest.mark.parametrize(
    ("op", "format"),
    [*((op, "nf4" if cases.formats else "") for op, cases in OPS.items()), ("quantize", "iq4_nl")],
)
def test_a_case_with_every_option_back_at_its_default_can_be_judged(op, format):
    for drawn in drawn_cases("quick", op, format, 0, 4 if op == "quantize" else 2):
        [outcome] = check(replace(drawn, relaxed=RELAXATIONS.index((1, True)))(), [load_backend("ref")])
        assert outcome.status == "passed"


def test_a_plainer_case_names_no_option_that_the_kernel_lacks():
    def kernel(x, w, bias=None):
        if bias is not None or w.format != "q8_0":
            raise Unsupported("only q8_0 without a bias")
        return linear.linear(x=x, w=w)

    report = conform(SimpleNamespace(ARRAYS="numpy", linear=kernel), format="q8_0", cases=14)
    assert report.passed
    assert any("activations=None" in outcome.call and outcome.status == "passed" for outcome in report.outcomes)


def test_a_plainer_case_gives_its_block_size_as_a_number():
    plainest = RELAXATIONS.index((1, True))
    cases = [replace(drawn, relaxed=plainest)() for drawn in drawn_cases("quick", "quantize", "nf4", 0, 6)]
    assert {case.arguments["block_size"] for case in cases} == {64}
