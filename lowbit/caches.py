"""Backends cache what they derive from a format's name or from tuning tables. This is how they forget it."""

from collections.abc import Callable

_clearers: list[Callable[[], None]] = []


def on_clear(clear: Callable[[], None]) -> None:
    _clearers.append(clear)


def clear_caches() -> None:
    """Call this when a name in `lowbit.FORMATS` changes its meaning."""
    for clear in _clearers:
        clear()
