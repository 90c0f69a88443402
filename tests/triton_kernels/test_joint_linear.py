"""The default cases are too few to give every matmul kernel a shared launch, so these force each in turn."""

import pytest

from lowbit.arrays import BFLOAT16
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import Case
from lowbit.conformance.draw import Draw
from lowbit.conformance.packed import draw_weights
from lowbit.conformance.runner import check
from lowbit.triton_kernels.launch import overriding
from lowbit.triton_kernels.runtime.plan import Plan


@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize("kernel", ["cuda_cores", "few_rows", "clustered", "staged", "tiled"])
def test_matrices_of_one_format_share_a_launch(kernel, has_biases, monkeypatch):
    launched, launch = [], Plan.launch

    def spy(plan, kernel, *arguments, **constants):
        launched.append(kernel.__name__)
        return launch(plan, kernel, *arguments, **constants)

    monkeypatch.setattr(Plan, "launch", spy)
    draw, rows = Draw(0, "joint_linear", "q4_k", 0), (256, 128, 128)
    arguments = {
        "x": draw.floats((3, 512), BFLOAT16, texture="normal"),
        "weights": [draw_weights(draw, (n, 512), "model") for n in rows],
        "biases": [draw.floats([n], BFLOAT16, texture="normal") for n in rows] if has_biases else None,
    }
    with overriding(kernel=kernel):
        [outcome] = check(Case("joint_linear", "q4_k", "forced", arguments), [load_backend("triton")])
    assert (outcome.status, outcome.failure) == ("passed", None)
    assert [name for name in launched if name.startswith("matmul")] == [f"matmul_{kernel}"]
