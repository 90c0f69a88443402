"""Finds cases for a kernel that refuses some, so that each format that it supports gets a full share."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lowbit.conformance.case import Recipe
from lowbit.conformance.profiles import MOST_RELAXED, Drawn, drawn_cases, share
from lowbit.conformance.runner import Outcome

PROBES = 32  # draws for a format before it counts as not supported
TRIES = 64  # draws for each missing case

Key = tuple[int, str, str]  # a backend's number, an op and a format


class Redraws:
    """Give `note` every outcome. After the profile's own cases, run `probes`, and then `replacements`."""

    def __init__(self, profile: str, seed: int, count: int | None, every_format: bool) -> None:
        self._profile, self._seed, self._count, self._every_format = profile, seed, count, every_format
        self._accepted = defaultdict[Key, set[tuple[int, int]]](set)
        self._names: dict[int, str] = {}
        self._refused: dict[Key, None] = {}  # a set that keeps its order
        self._supported: set[Key] = set()

    def note(self, recipe: Recipe, backend: int, outcome: Outcome) -> None:
        key, drawn = (backend, recipe.op, recipe.format), recipe.make
        if not isinstance(drawn, Drawn):
            return
        self._names[backend] = outcome.backend
        if outcome.refused:
            self._refused[key] = None
        elif outcome.status != "skipped":
            self._accepted[key].add((drawn.index, drawn.refill))
        # A kernel may return early for an empty input, whatever its format.
        if outcome.is_evidence:
            self._supported.add(key)

    def probes(self) -> list[Recipe]:
        """One for each format whose every case was refused, which may have been for their shapes or options."""
        return [
            _search(Drawn(op, format, self._seed, 0), backend, PROBES, (0, MOST_RELAXED))
            for backend, op, format in self._refused
            if format and (backend, op, format) not in self._supported
        ]

    def replacements(self) -> list[Recipe]:
        return [
            _search(drawn, key[0], TRIES, range(MOST_RELAXED + 1))
            for key, wanted in self._wanted().items()
            for drawn in wanted
            if (drawn.index, drawn.refill) not in self._accepted[key]
        ]

    def shortfalls(self) -> list[str]:
        """Why the run must not pass. An op may refuse all its cases only if the user chose other formats."""
        wanted = self._wanted()
        lines = [
            f"{self._names[key[0]]} accepts too few cases of {f'{key[1]} {key[2]}'.strip()}: "
            f"{len(self._accepted[key])} were found, and {math.ceil(len(cases) / 2)} are needed."
            for key, cases in wanted.items()
            if 2 * len(self._accepted[key]) < len(cases)
        ]
        in_some_format = {key[:2] for key in wanted}
        unchecked = {(self._names[key[0]], key[1]): None for key in self._refused if key[:2] not in in_some_format}
        return lines + [
            f"{name} accepts no case of {op}, in any format." for name, op in unchecked if self._every_format
        ]

    def _wanted(self) -> dict[Key, list[Drawn]]:
        """For each op of a backend that refused something, the formats that it supports share all the op's cases."""
        wanted = {}
        for backend, op in dict.fromkeys(key[:2] for key in self._refused):
            keys = sorted(key for key in self._supported if key[:2] == (backend, op))
            if (backend, op, "") in self._refused:
                keys = [(backend, op, "")]
            for key in keys:
                count = self._count or share(self._profile, op, len(keys))
                wanted[key] = drawn_cases(self._profile, op, key[2], self._seed, count)
        return wanted


def _search(drawn: Drawn, backend: int, tries: int, levels: Sequence[int]) -> Recipe:
    def candidates() -> Iterator[Drawn]:
        return (replace(drawn, redraw=redraw, relaxed=level) for redraw in range(tries) for level in levels)

    return Recipe(drawn.op, drawn.format, drawn, backend, candidates)
