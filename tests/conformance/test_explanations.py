"""What a user reads first after an everyday slip."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lowbit.conformance import conform
from lowbit.conformance.mutants.edits import Edit
from lowbit.conformance.page import to_html

RESULT = "return values.astype(out_dtype)"


def explained(op, old, new, folder, **options):
    kernels = SimpleNamespace(ARRAYS="numpy", **{op: getattr(Edit(op, "slip", True, old, new).load().module, op)})
    return conform(kernels, failures=folder, **options)


@pytest.mark.parametrize(
    ("format", "old", "new", "clue"),
    [
        ("nf4", "[data >> 4, data & 15]", "[data & 15, data >> 4]", "each two neighbours swapped"),
        ("q4_0", "[qs & 15, qs >> 4]", "[qs >> 4, qs & 15]", "the halves of each 32 swapped"),
        ("q4_0", "np.int8) - 8", "np.int8) - 7", "as when a zero point or a minimum is wrong"),
        ("mxfp4", "- 128", "- 127", "a constant factor of 2."),
        ("nf4", ' + w.arrays["offset"]', "", "when the scales of w are not nested"),
        ("nf4", "element // w.block_size", "element // (2 * w.block_size)", "as when a scale is wrong"),
        ("q8_0", RESULT, "return slips.truncated(values, out_dtype)", "only in bfloat16"),
        ("q8_0", RESULT, "return slips.through(values, np.float16).astype(out_dtype)", "bits are right"),
        ("q8_0", RESULT, "values[..., 1024:] = 0\n    " + RESULT, "axis `k` has 1056 or more"),
        ("q8_0", 'w.arrays["data"].flatten()', 'slips.as_contiguous(w.arrays["data"]).flatten()', "w is contiguous"),
    ],
    ids=str,
)
def test_the_first_lines_point_to_the_cause(format, old, new, clue, tmp_path):
    [lead] = explained("dequantize", old, new, tmp_path, format=format).leads
    assert clue in " ".join(lead.clues)


@pytest.mark.parametrize(
    ("old", "new", "clue"),
    [
        ("-angle if inverse else angle", "angle", "inverse seems to be ignored"),
        ("np.where(np.isfinite(copied), copied, 0)", "copied", "when x has no NaN or Inf"),
    ],
)
def test_an_option_or_a_nan_is_named(old, new, clue, tmp_path):
    [lead] = explained("tail_rope", old, new, tmp_path, cases=9).leads
    assert clue in " ".join(lead.clues)


def test_an_option_that_explains_one_result_by_chance_is_no_clue(tmp_path):
    """Under eps=0 a head of zeros is NaN, so a kernel that zeroes NaN looks there as if it ignored eps."""
    old = "return result.astype"
    [lead] = explained("rmsnorm_rope", old, "return np.nan_to_num(result).astype", tmp_path, cases=10).leads
    assert "ignored" not in " ".join(lead.clues) != ""


def test_a_partial_tile_is_named(tmp_path):
    [lead] = explained(
        "dequantize",
        RESULT,
        "values.reshape(-1, 1)[len(values.flat) // 64 * 64 :] = 9\n    " + RESULT,
        tmp_path,
        format="int8",
    ).leads
    assert "ends in a partial tile" in " ".join(lead.clues)


def test_the_lead_is_finite_and_shows_its_weights_and_where_it_is_wrong(tmp_path):
    report = explained(
        "dequantize", "[data >> 4, data & 15]", "[data & 15, data >> 4]", tmp_path, format=["nf4", "int8"]
    )
    [lead], [text] = report.leads, report.explanations()
    assert (lead.failure.rule, "exactly 0," in lead.failure.detail) == ("exact", False)
    assert lead.clues[0] == "It fails only in nf4, and passes in int8."
    assert all(part in text for part in ("w from weight 0 = [", "w.data = ", "w.absmax = [", "expected  ", "got  "))
    assert np.mean([cell == "1" for row in lead.errors.cells for cell in row]) > 0.8
    assert "A map of the wrong elements of result" in to_html(report)


def test_an_output_that_is_never_written_is_named_first(tmp_path):
    def dequantize(w, out_dtype, rows=None):
        return torch.empty(w.shape if rows is None else (*rows.shape, w.shape[1]), dtype=out_dtype)

    [lead, *_] = conform(SimpleNamespace(DEVICE="cpu", dequantize=dequantize), format="q8_0", failures=tmp_path).leads
    assert "never written" in lead.clues[0]
