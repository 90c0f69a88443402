"""Shares cases among workers so that each compiles as little as it can."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from lowbit.conformance.case import Recipe


class Schedule:
    """A worker takes all the cases of one op and format. When none are left, it takes the later half of another's."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        groups = defaultdict[tuple[str, str], deque[int]](deque)
        for index, recipe in enumerate(recipes):
            groups[recipe.op, recipe.format].append(index)
        # Longest last, and so taken first, so that the workers finish together.
        self._fresh, self._begun = sorted(groups.values(), key=len), list[deque[int]]()
        self._lock = threading.Lock()

    def share(self) -> Iterator[int]:
        """One worker's cases."""
        own = deque[int]()
        with self._lock:
            self._begun.append(own)
        while (index := self._next(own)) is not None:
            yield index

    def _next(self, own: deque[int]) -> int | None:
        with self._lock:
            if not own and self._fresh:
                own += self._fresh.pop()
            elif not own:
                longest = max(self._begun, key=len)
                own.extendleft([longest.pop() for _ in range((len(longest) + 1) // 2)])
            return own.popleft() if own else None
