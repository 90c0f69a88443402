"""Which cases a run takes."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowbit.conformance.backends import BACKENDS
from lowbit.conformance.case import Case, Recipe, draw_case
from lowbit.conformance.large import large_cases
from lowbit.conformance.ops import OPS
from lowbit.conformance.representatives import representatives
from lowbit.conformance.runner import BackendInfo
from lowbit.conformance.simpler import changed_options, with_arguments

# The multiple of each op's default count, and how many sets of values each of those calls gets.
RANDOM_PROFILES = {"quick": (1, 1), "full": (10, 1), "soak": (10, 30)}
PROFILES = (*RANDOM_PROFILES, "large")
MOST_CASES = 1_000_000
# An op's `count` is for each of this many formats. Fewer formats share the same total, so that a kernel for one format
# is checked as well as a general one. Very many share a little less, since fewer cases then reuse a compiled kernel.
BUDGET_IN_FORMATS, BUDGET_IN_MANY_FORMATS, MOST_SHARES = 16, 14, 8
# For a kernel that refuses a case: the chance that each option goes back to its default, and whether the layouts stay.
# The layouts go last, or a kernel that only lacks an option would hardly ever see a strided input.
RELAXATIONS = tuple((chance, keeps_layouts) for keeps_layouts in (True, False) for chance in (0, 0.5, 1))
MOST_RELAXED = len(RELAXATIONS) - 1


@dataclass(frozen=True)
class Drawn:
    """Makes a random case when called.

    Attributes:
        relaxed: An index into RELAXATIONS. 0 leaves the case as it was drawn.
    """

    op: str
    format: str
    seed: int
    index: int
    refill: int = 0
    redraw: int = 0
    relaxed: int = 0

    def __call__(self) -> Case:
        case = draw_case(OPS[self.op], self.format, self.seed, self.index, self.refill, self.redraw)
        if not self.relaxed:
            return case
        (chance, keeps_layouts), coin = RELAXATIONS[self.relaxed], random.Random(f"{self.index} {self.redraw}")
        dropped = {name: value for name, value in changed_options(case).items() if coin.random() < chance}
        case = replace(with_arguments(case, **dropped), label=f"{case.label}, made plainer")
        return case if keeps_layouts else replace(case, layouts={}, out=None)


def profile_cases(
    profile: str,
    ops: Sequence[str],
    formats: Sequence[str] = (),
    seed: int = 0,
    count: int | None = None,
    backends: Sequence[BackendInfo] = (),
) -> list[Recipe]:
    """For each op and format, `count` calls or the profile's own number.

    No `formats` means all. Our own backends interpret declarations, so a quick run gives them only representatives.
    """
    if profile == "large":
        if count is not None:
            raise ValueError("the large profile chooses its own cases, so it takes no number of them.")
        return large_cases(ops, formats, seed)
    _, fills = RANDOM_PROFILES[profile]
    chosen = {op: formats_of(op, formats) for op in ops}
    if profile == "quick" and not formats and all(backend.name in BACKENDS for backend in backends):
        chosen = {op: representatives(names) for op, names in chosen.items()}
    counts = {(op, format): count or share(profile, op, len(chosen[op])) for op in ops for format in chosen[op]}
    if (total := sum(counts.values()) * fills) > MOST_CASES:
        raise ValueError(f"that makes {total:,} cases, but a run takes at most {MOST_CASES:,}. Use several seeds.")
    return [
        Recipe(op, format, drawn)
        for (op, format), calls in counts.items()
        for drawn in drawn_cases(profile, op, format, seed, calls)
    ]


def formats_of(op: str, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that the op takes, or else all that it lists. An op without weights has the format ""."""
    known = OPS[op].formats or ("",)
    return [format for format in dict.fromkeys([*known, *wanted]) if format in known and format in (wanted or known)]


def drawn_cases(profile: str, op: str, format: str, seed: int, calls: int) -> list[Drawn]:
    _, fills = RANDOM_PROFILES[profile]
    return [Drawn(op, format, seed, index, refill) for index in range(calls) for refill in range(fills)]


def share(profile: str, op: str, formats: int) -> int:
    """The number of calls for each of so many formats."""
    multiple, _ = RANDOM_PROFILES[profile]
    budget = BUDGET_IN_FORMATS if formats <= 2 * BUDGET_IN_FORMATS else BUDGET_IN_MANY_FORMATS
    return math.ceil(OPS[op].count * multiple * (min(budget / formats, MOST_SHARES) if OPS[op].formats else 1))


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
