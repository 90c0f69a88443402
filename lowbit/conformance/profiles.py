"""Which cases a run takes."""

from collections.abc import Sequence

from lowbit.conformance.case import Recipe
from lowbit.conformance.large import large_cases
from lowbit.conformance.ops import OPS
from lowbit.conformance.runner import BackendInfo, random_cases

MULTIPLES = {"quick": 1, "full": 10}  # of each op's default count
PROFILES = (*MULTIPLES, "large")


def profile_cases(
    profile: str, ops: Sequence[str], formats: Sequence[str], seed: int, count: int | None
) -> list[Recipe]:
    if profile == "large":
        return large_cases(ops, formats, seed)
    return random_cases(ops, formats, seed, count, MULTIPLES[profile])


def defined_ops(wanted: Sequence[str], backends: Sequence[BackendInfo]) -> list[str]:
    """The ops that are wanted, or else all that some backend defines."""
    defined = [op for op in OPS if any(op in backend.ops for backend in backends)]
    if absent := [op for op in wanted if op not in defined]:
        names = ", ".join(backend.name for backend in backends)
        raise ValueError(f"there is no {absent[0]} in {names}, only {', '.join(defined)}.")
    return list(wanted or defined)
