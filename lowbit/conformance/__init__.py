"""The conformance suite: the same seeded cases on every backend, judged against the reference in float64."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowbit.conformance.api import assert_conforms, conform, replay
    from lowbit.conformance.backends import Unsupported
    from lowbit.conformance.report import Report

__all__ = ["Report", "Unsupported", "assert_conforms", "conform", "replay"]

_HOMES = {"Report": "report", "Unsupported": "backends", "assert_conforms": "api", "conform": "api", "replay": "api"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command can start its workers before it loads JAX and torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
