"""Hands a kernel what Python has worked out from a declaration."""

import hashlib
from typing import Any

import triton.language as tl


class Constants:
    """A `tl.constexpr` argument whose attributes a kernel reads. Functions and other Constants stay as they are."""

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value if callable(value) or isinstance(value, Constants) else tl.constexpr(value))
        # Triton names the copies of a function by the reprs of their constants.
        text = repr({name: getattr(value, "__name__", value) for name, value in values.items()})
        self._name = type(self).__name__ + hashlib.sha256(text.encode()).hexdigest()[:12]

    def __getattr__(self, name: str) -> Any:  # tells type checkers that the attributes exist
        raise AttributeError(name)

    def __repr__(self) -> str:
        return self._name
