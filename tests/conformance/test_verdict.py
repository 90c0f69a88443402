import numpy as np
import pytest

from lowbit.arrays import BFLOAT16
from lowbit.conformance.op import Expected
from lowbit.conformance.verdict import judge

NAN, INF = np.nan, np.inf


def broken_rule(actual, value, dtype=np.float16, **allowances):
    failure = judge([np.array([actual], dtype)], [(Expected(np.array([value]), dtype, **allowances),)]).failure
    return failure and failure.rule


@pytest.mark.parametrize(
    ("actual", "value", "allowances", "rule"),
    [
        (2048, 2049, {}, None),  # a tie goes to the even neighbour
        (2050, 2049, {}, "exact"),
        (2050, 2049, {"bound": 0.01}, None),
        (2052, 2049, {"bound": 0.01}, "error bound"),
        (-0.0, 0.0, {}, None),
        (INF, 65520, {}, None),
        (65504, 65520, {}, "exact"),
        (INF, 65519, {}, "non-finite values"),
        (NAN, 1, {"bound": 1e9}, "non-finite values"),
        (NAN, NAN, {}, None),
        (INF, NAN, {}, "non-finite values"),
        (-INF, INF, {}, "non-finite values"),
        (INF, 1, {"non_finite": True}, None),
        (1, 1, {"non_finite": True}, "non-finite values"),
        (NAN, 1, {"unspecified": True}, None),
        (0, 2.0**-24, {}, "exact"),  # float16 subnormals count
        (0, 2.0**-130, {"dtype": BFLOAT16}, None),
        (0, 2.0**-126, {"dtype": np.float32}, "exact"),
        (3, 4, {"dtype": np.int32}, "exact"),
    ],
)
def test_one_element(actual, value, allowances, rule):
    assert broken_rule(actual, value, **allowances) == rule


def test_a_result_must_match_one_rounding_as_a_whole():
    options = [(Expected(np.array(values), np.float32),) for values in ([1.0, 2.0], [3.0, 4.0])]
    assert judge([np.float32([3, 4])], options).failure is None
    assert judge([np.float32([1, 4])], options).failure.detail == "result[1]: expected exactly 2, got 4 (1 of 2 wrong)"


@pytest.mark.parametrize("outputs", [[], [np.zeros(3, np.float32)], [np.zeros(2, np.float16)], [None]])
def test_the_wrong_form_fails(outputs):
    assert judge(outputs, [(Expected(np.zeros(2), np.float32),)]).failure.rule == "the result's form"


def test_unspecified_elements_do_not_count_as_checked():
    expected = Expected(np.zeros(3), np.float32, unspecified=[True, True, False])
    assert judge([np.zeros(3, np.float32)], [(expected,)]).elements == 1
