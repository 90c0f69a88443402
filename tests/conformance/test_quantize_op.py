"""The suite's rules for `quantize` catch quantisers that are slightly wrong."""

from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from lowbit import ref
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import Case
from lowbit.conformance.runner import check

X = np.random.default_rng(0).standard_normal((64, 512), np.float32)
X[0, 0] = np.nan

FAULTS = {
    "hides a NaN": jnp.nan_to_num,
    "drops a column": lambda x: x.at[:, -1].set(0),
    "rounds to bfloat16 first": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
}


@pytest.mark.parametrize(
    ("format", "options", "faults"),
    [
        ("q8_0", {}, FAULTS),
        ("nf4", {"nested": True}, FAULTS),
        ("q6_k", {}, ["hides a NaN", "drops a column"]),  # a search is held to a bound, not to its bits
    ],
)
def test_the_reference_passes_and_each_fault_fails(format, options, faults):
    def with_fault(spoil):
        module = SimpleNamespace(quantize=lambda x, **arguments: ref.quantize(spoil(x), **arguments))
        return replace(load_backend("ref"), module=module)

    case = Case("quantize", format, "a NaN in normal values", {"x": X, "format": format, **options})
    outcomes = check(case, [load_backend("ref"), *(with_fault(FAULTS[name]) for name in faults)])
    assert [outcome.status for outcome in outcomes] == ["passed"] + ["failed"] * len(faults)


@pytest.mark.parametrize(("scale", "status"), [(0.0, "passed"), (1e-3, "failed")])
def test_a_block_of_zeros_may_take_any_entry_while_it_decodes_to_zeros(scale, status):
    def lowest_entry_in_first_block(x, **arguments):
        w = ref.quantize(x, **arguments)
        data, absmax = w.arrays["data"].at[:32].set(0), w.arrays["absmax"].at[0].set(scale)
        return replace(w, arrays={**w.arrays, "data": data, "absmax": absmax})

    backend = replace(load_backend("ref"), module=SimpleNamespace(quantize=lowest_entry_in_first_block))
    case = Case("quantize", "nf4", "a block of zeros", {"x": np.float32([0] * 64 + [1] * 64), "format": "nf4"})
    assert [outcome.status for outcome in check(case, [backend])] == [status]
