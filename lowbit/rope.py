"""The frequencies that both RoPE ops take, with the scalings that extend a model's context."""

import math
import sys
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from lowbit.arrays import describe

Scaling = Mapping[str, Any]


def rope_frequencies(rope_dim: int, base: float, *, scaling: Scaling | None = None) -> np.ndarray:
    """The float32 `[rope_dim / 2]` radians per position: `base^(-2i / rope_dim)`, computed in float64.

    `scaling` is the `rope_parameters` or `rope_scaling` of a transformers config, of type linear, yarn or llama3.
    YaRN's attention factor is no frequency: pass it as `scale` to `rmsnorm_rope` or, squared, to `attention`.
    """
    if not isinstance(rope_dim, Integral) or isinstance(rope_dim, bool):
        raise TypeError(f"rope_frequencies: rope_dim is {rope_dim!r}, but must be an integer.")
    if rope_dim < 0 or rope_dim % 2:
        raise ValueError(f"rope_frequencies: rope_dim is {rope_dim}, but must be even and not negative.")
    base = _above(1, "base", base)
    frequencies = base ** -np.linspace(0, 1, rope_dim // 2, endpoint=False)
    if scaling is not None and (kind := _kind(scaling)) != "default":
        slowed = _SLOWED_SHARE[kind](frequencies, base, scaling)
        frequencies *= 1 - slowed + slowed / _setting(scaling, "factor")
    return frequencies.astype(np.float32)


def _linear(frequencies: np.ndarray, base: float, scaling: Scaling) -> np.ndarray:
    return np.ones_like(frequencies)


def _yarn(frequencies: np.ndarray, base: float, scaling: Scaling) -> np.ndarray:
    """A ramp over the pair index, from the pair that turns `beta_fast` times in the context to `beta_slow`'s."""
    pairs, context = len(frequencies), _setting(scaling, "original_max_position_embeddings")
    turns = _setting(scaling, "beta_fast", 32), _setting(scaling, "beta_slow", 1)
    start, end = (pairs * math.log(context / (math.tau * count), base) for count in turns)
    if scaling.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - start) / (end - start or 1e-3), 0, 1)


def _llama3(frequencies: np.ndarray, base: float, scaling: Scaling) -> np.ndarray:
    """A ramp over the number of turns that a pair makes in the context."""
    few = _setting(scaling, "low_freq_factor")
    many = _above(few, "scaling['high_freq_factor']", scaling.get("high_freq_factor"))
    turns = frequencies * _setting(scaling, "original_max_position_embeddings") / math.tau
    return np.clip((many - turns) / (many - few), 0, 1)


# Each scaling blends a frequency with that frequency divided by `factor`. These give the second one's share.
_SLOWED_SHARE: dict[str, Callable[[np.ndarray, float, Scaling], np.ndarray]] = {
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
}


def _kind(scaling: Scaling) -> str:
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_frequencies: scaling is {describe(scaling)}, but must be a mapping or None.")
    kind, known = scaling.get("rope_type", scaling.get("type")), ["default", *_SLOWED_SHARE]
    if kind not in known:
        raise ValueError(f"rope_frequencies: scaling['rope_type'] is {kind!r}, but must be one of {', '.join(known)}.")
    return kind


def _setting(scaling: Scaling, name: str, default: float | None = None) -> float:
    value = scaling.get(name)
    return _above(0, f"scaling[{name!r}]", default if value is None else value)


def _above(limit: float, name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not limit < value <= sys.float_info.max:
        raise ValueError(f"rope_frequencies: {name} is {value!r}, but must be a finite number above {limit:g}.")
    return float(value)
