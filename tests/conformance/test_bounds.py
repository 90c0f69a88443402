"""Right kernels at the edges of what the ops permit, where a bound that is too tight would fail them."""

from dataclasses import replace

import numpy as np
import pytest

from lowbit import FORMATS, QuantizedTensor, ref
from lowbit.conformance.case import Case
from lowbit.conformance.mutants.edits import catalogue
from lowbit.conformance.runner import check, expectation
from lowbit.conformance.verdict import judge


def failure(op, variant="unedited", **arguments):
    [edit] = [edit for edit in catalogue() if (edit.op, edit.name) == (op, variant)]
    [outcome] = check(Case(op, "", "", arguments), [edit.load()])
    assert outcome.elements
    return outcome.failure


def test_three_tf32_products_at_their_worst():
    worst = np.float32(1 + 2**-10 - 2**-23)  # every bit that TF32 drops is set
    w = QuantizedTensor.from_codes(
        np.zeros(1, np.uint8), "int8", (1, 1), absmax=np.float32([1]), block_size=32, code=np.full(256, worst)
    )
    assert failure("linear", "three TF32 products", x=np.full((1, 1), worst), w=w) is None


@pytest.mark.parametrize("format", ["affine4_g64_bf16", "without_oracle"])
def test_a_weight_that_cancels_to_a_subnormal_may_be_kept_or_flushed(register, format):
    register(replace(FORMATS["affine4_g64_bf16"], name="without_oracle", oracle=None))
    scale, minimum, right = np.float32([[[1.5]], [[1.25]], [[0.25]]]) * np.float32(2**-126)
    w = ref.pack(ref.Unpacked(np.ones((1, 64), np.int32), scale, minimum), "affine4_g64_bf16")
    w = QuantizedTensor.from_arrays({"data": np.asarray(w.arrays["data"])}, format, w.shape)
    expected = expectation(Case("dequantize", format, "", {"w": w, "out_dtype": np.dtype(np.float32)}))
    verdicts = [judge([np.full(w.shape, value)], expected) for value in (right, 0 * right, 2 * right, -right)]
    assert [verdict.failure is None for verdict in verdicts] == [True, True, False, False]


def test_a_subnormal_product_allows_nothing_above_the_smallest_normal_number():
    unit = np.float32(2**-126)
    codes = np.full((1, 64), 8, np.int32)  # NF4's smallest entry above zero, 0.08
    w = ref.pack(ref.Unpacked(codes, np.float32([8 * unit])), "nf4").map(np.asarray)
    expected = expectation(Case("dequantize", "nf4", "", {"w": w, "out_dtype": np.dtype(np.float32)}))
    right = np.float32(FORMATS["nf4"].code[8]) * (8 * unit)
    verdicts = [judge([np.full(w.shape, value)], expected) for value in (right, 0 * right, 2 * right)]
    assert [verdict.failure is None for verdict in verdicts] == [True, True, False]


@pytest.mark.parametrize(("op", "options"), [("tail_rope", {}), ("rmsnorm_rope", {"weight": None})])
def test_a_subnormal_frequency_need_not_be_flushed(op, options):
    x, positions = np.float32([[[[1, 0]]]]), np.int32([1_000_000])
    assert failure(op, x=x, positions=positions, frequencies=np.float32([1e-40]), **options) is None
