"""Faults that only a GPU shows."""

import pytest

from lowbit.conformance import conform
from lowbit.conformance.runner import POISONS, STALE_GRAPH, UNCAPTURABLE

pytestmark = pytest.mark.gpu

KERNEL = """
import pathlib, torch
from lowbit import triton_kernels as tk

ran = pathlib.Path(__file__).with_suffix(".ran")

def softmax_topk(logits, **options):
    {fault}
    ran.touch()
    return tk.softmax_topk(logits, **options)
"""
CASES = 7  # the second and the sixth are replayed as graphs


@pytest.mark.parametrize(
    ("fault", "rules"),
    [
        ("pass", set()),
        ("logits.sum().item()", {UNCAPTURABLE}),
        ("logits = torch.zeros_like(logits) if torch.cuda.is_current_stream_capturing() else logits", {STALE_GRAPH}),
        ("ran.exists() or (ran.touch(), torch.zeros(1).cuda()[torch.tensor([9]).cuda()].item())", {POISONS}),
    ],
    ids=["right", "reads on the host", "stale in a graph", "device-side assertion"],
)
def test_the_fault_fails_its_cases_and_the_rest_pass(tmp_path, fault, rules):
    (tmp_path / "kernel.py").write_text(KERNEL.format(fault=fault))
    report = conform(tmp_path / "kernel.py", cases=CASES)
    assert {outcome.failure.rule for outcome in report.failures} == rules
    assert report.outcomes[-1].status == "passed"
