"""A case depends on its seed, op, format and index, and on nothing else."""

import hashlib

import pytest

from lowbit.conformance.case import Recipe
from lowbit.conformance.ops import OPS
from lowbit.conformance.profiles import profile_cases
from lowbit.conformance.suite import Schedule


def digests(profile="quick", ops=tuple(OPS), formats=(), seed=0):
    cases = (recipe() for recipe in profile_cases(profile, ops, formats, seed, None))
    return {(case.op, case.format, case.label): case.digest() for case in cases}


@pytest.fixture(scope="module")
def quick():
    return digests()


def test_the_default_cases_have_the_same_bytes_on_every_machine(quick):
    """Change this only along with the code that draws cases."""
    assert hashlib.sha256("".join(quick.values()).encode()).hexdigest()[:16] == "cca1dc1f13ae82c6"


def test_a_filter_changes_no_case_and_full_extends_quick(quick):
    chosen = digests(ops=["linear"], formats=["q5_k"])
    assert chosen.items() < quick.items()
    assert chosen.items() < digests("full", ["linear"], ["q5_k"]).items()
    assert not set(digests(ops=["linear"], formats=["q5_k"], seed=1).values()) & set(chosen.values())


def test_a_worker_keeps_to_one_op_and_format_until_it_can_only_help():
    schedule = Schedule([Recipe("linear", format, None) for format in "aaaaabb"])
    first, second = schedule.share(), schedule.share()
    assert [next(first), next(second), next(first), *second, *first] == [0, 5, 1, 6, 2, 3, 4]
