"""Tiled cases, with few copies so that they run anywhere."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lowbit.conformance.backends import as_backend, load_backend, missing
from lowbit.conformance.case import leaves
from lowbit.conformance.large import GRID_ROWS, OFFSET_ELEMENTS, PERIOD, large_cases
from lowbit.conformance.ops import OPS
from lowbit.conformance.runner import check


def with_few_copies(case):
    return replace(case, gpu_only=False, tiling=case.tiling._replace(copies=3))


@pytest.fixture
def metal():
    if reason := missing("metal"):
        pytest.skip(reason)
    return load_backend("metal")


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.tiled])
def test_each_op_passes_both_limits_and_a_right_kernel_passes(op, metal):
    cases = [recipe() for recipe in large_cases([op], ["nf4"] if OPS[op].formats else [], 0)]
    for rows, elements in zip(cases[::2], cases[1::2]):
        largest = max(
            math.prod(part.shape) for name in elements.tiling.arguments for part in leaves(elements.arguments[name])
        )
        assert rows.tiling.copies * PERIOD > GRID_ROWS
        assert elements.tiling.copies * largest > OFFSET_ELEMENTS
        assert [outcome.status for outcome in check(with_few_copies(rows), [metal])] == ["passed"]


@pytest.mark.parametrize("wrong", [1e3, -1e3, float("nan")])
def test_one_wrong_element_in_one_copy_fails(wrong, metal):
    def tail_rope(**arguments):
        y = metal.module.tail_rope(**arguments)
        y[PERIOD + 1, 0, 0, 0] = wrong
        return y

    case = with_few_copies(large_cases(["tail_rope"], [], 0)[0]())
    [outcome] = check(case, [as_backend("kernel", SimpleNamespace(DEVICE="cpu", tail_rope=tail_rope))])
    assert outcome.failure.detail.startswith("result[1, 0, 0, 0]")
