"""Backends cache what they derive from tuning tables. This is how they forget it."""

from collections.abc import Callable

_clearers: list[Callable[[], None]] = []


def on_clear(clear: Callable[[], None]) -> None:
    _clearers.append(clear)


def clear_caches() -> None:
    """Call this after changing a tile."""
    for clear in _clearers:
        clear()
