"""Which cases a run takes."""

import functools
from collections.abc import Sequence

from lowbit.conformance.case import Case, Recipe, draw_case
from lowbit.conformance.large import large_cases
from lowbit.conformance.ops import OPS
from lowbit.conformance.runner import BackendInfo

# The multiple of each op's default count, and how many sets of values each of those calls gets.
RANDOM_PROFILES = {"quick": (1, 1), "full": (10, 1), "soak": (10, 30)}
PROFILES = (*RANDOM_PROFILES, "large")
MOST_CASES = 1_000_000


def profile_cases(
    profile: str, ops: Sequence[str], formats: Sequence[str] = (), seed: int = 0, count: int | None = None
) -> list[Recipe]:
    """For each op and format, `count` calls or the profile's own number. No `formats` means every case."""
    if profile == "large":
        if count is not None:
            raise ValueError("the large profile chooses its own cases, so it takes no number of them.")
        return large_cases(ops, formats, seed)
    multiple, fills = RANDOM_PROFILES[profile]
    counts = {
        (op, format): OPS[op].count * multiple if count is None else count
        for op in ops
        for format in OPS[op].formats or ("",)
        if not formats or format in formats
    }
    if (total := sum(counts.values()) * fills) > MOST_CASES:
        raise ValueError(f"that makes {total:,} cases, but a run takes at most {MOST_CASES:,}. Use several seeds.")
    return [
        Recipe(op, format, functools.partial(_case, op, format, seed, index, refill))
        for (op, format), calls in counts.items()
        for index in range(calls)
        for refill in range(fills)
    ]


def defined_ops(wanted: Sequence[str], backends: Sequence[BackendInfo]) -> list[str]:
    """The ops that are wanted, or else all that some backend defines."""
    defined = [op for op in OPS if any(op in backend.ops for backend in backends)]
    if absent := [op for op in wanted if op not in defined]:
        names = ", ".join(backend.name for backend in backends)
        message = f"there is no {absent[0]} in {names}, only {', '.join(defined)}."
        if OPS[absent[0]].definition.definition.__module__ == "__main__":
            message += " A worker cannot import an op from a notebook: pass the backend's module in place of its name."
        raise ValueError(message)
    return list(wanted or defined)


def _case(op: str, format: str, seed: int, index: int, refill: int) -> Case:
    return draw_case(OPS[op], format, seed, index, refill)
