"""The conformance suite: the same seeded cases on every backend, judged against the reference in float64."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowbit.conformance.api import assert_conforms, conform, replay
    from lowbit.conformance.backends import Unsupported
    from lowbit.conformance.draw import Draw
    from lowbit.conformance.op import Expected
    from lowbit.conformance.ops import register_cases
    from lowbit.conformance.plain import Plain
    from lowbit.conformance.report import Report

__all__ = [
    "Draw",
    "Expected",
    "Plain",
    "Report",
    "Unsupported",
    "assert_conforms",
    "conform",
    "register_cases",
    "replay",
]

_HOMES = {
    "Draw": "draw",
    "Expected": "op",
    "Plain": "plain",
    "Report": "report",
    "Unsupported": "backends",
    "register_cases": "ops",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command can start its workers before it loads JAX and torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
