"""Reads GGUF metadata with its types and ranges checked. Every error names the file and the key."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowbit.io import Weights

_REQUIRED: Any = object()
_MAX_SIZE = 2**20  # of a width or a count of heads; the widest real layer has 2^16


@dataclass(frozen=True)
class Metadata:
    """The keys of a file that start with `prefix`, such as "llama." or "tokenizer.ggml."."""

    weights: Weights
    prefix: str = ""

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.weights.path}: {message}")

    def wrong(self, key: str, expected: str) -> ValueError:
        return self.error(f"{self.prefix}{key} is {self.value(key, None)!r:.100}, but must be {expected}.")

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        """As a Python value of any type."""
        value = self.weights.metadata.get(self.prefix + key, default)
        if value is _REQUIRED:
            raise self.error(f"the metadata has no {self.prefix}{key}.")
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def integer(self, key: str, default: Any = _REQUIRED, *, least: int = 0) -> int:
        value = self.value(key, default)
        if type(value) is not int or value < least:
            raise self.wrong(key, f"an integer of at least {least}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        """A width or a count. A file may list it for each layer, but a transformers model has one for all."""
        value = self.value(key, default)
        if isinstance(value, list):
            if len(value) != self.integer("block_count") or len(set(value)) != 1:
                raise self.wrong(key, "the same for each of the layers")
            value = value[0]
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise self.wrong(key, f"an integer from 1 to {_MAX_SIZE:,}")
        return value

    def number(self, key: str, default: Any = _REQUIRED, *, above: float | None = None) -> float:
        """Finite, and not negative."""
        value = self.value(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf or (above is not None and value <= above):
            raise self.wrong(key, "a finite number " + ("of at least 0" if above is None else f"above {above}"))
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.value(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        if not isinstance(value := self.value(key, default), str):
            raise self.wrong(key, "a string")
        return value

    def items(self, key: str, kinds: tuple[type, ...], default: Any = _REQUIRED) -> list[Any]:
        """An array. All the items of a GGUF array have one type."""
        value = self.value(key, default)
        if not isinstance(value, list) or (value and type(value[0]) not in kinds):
            raise self.wrong(key, f"a list of {kinds[0].__name__}")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuses a setting that llama.cpp obeys and the transformers model cannot."""
        if (value := self.value(key, supported[0])) not in supported:
            raise self.error(f"{self.prefix}{key} is {value!r:.100}, but only {supported[0]} is supported.")
