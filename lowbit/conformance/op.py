"""What the suite needs to know about an op: what to draw, and what results are allowed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowbit.conformance.draw import Draw

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Expected:
    """What one output may hold. Masks and bounds broadcast against `value`.

    Attributes:
        value: The result before it is rounded to `dtype`. A NaN demands a NaN, and an Inf that same Inf.
        bound: The error allowed before that rounding. Zero means exact.
        non_finite: Where the output must be NaN or Inf, and either will do.
        unspecified: Where anything will do. This overrides the rest.
    """

    value: np.ndarray
    dtype: DTypeLike
    bound: ArrayLike = 0.0
    non_finite: ArrayLike = False
    unspecified: ArrayLike = False
    name: str = "result"


def _as_tuple(result: Any, arguments: Arguments) -> tuple[np.ndarray, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(frozen=True)
class Op:
    """An op of the suite. Seeds, layouts, guards, the output's rounding and reports belong to the runner.

    Attributes:
        name: The function's name in every backend.
        cases: Draws keyword arguments: NumPy arrays and dtypes, QuantizedTensors, plain values, and lists or tuples.
        expect: Takes those arguments and gives one `Expected` for each output. It gives several such tuples when the
            op permits several roundings, and a result must then match one of them as a whole.
        count: The default number of cases, for each format if the op has formats.
        formats: The formats that `draw.format` goes through. `lowbit.FORMATS` includes those that are registered later.
        axes: Names for each array argument's last axes, so that the shrinker cuts alike those that must agree.
            "|" parts the forms of an argument that has several.
        takes_out: Whether the kernels accept `out=`.
        in_place: The argument that `out` may be.
        observe: Turns a backend's result, already on the host, and the arguments into what `expect` describes.
    """

    name: str
    cases: Callable[[Draw], Arguments]
    expect: Callable[..., Sequence[tuple[Expected, ...]]]
    count: int
    formats: Collection[str] = ()
    axes: Mapping[str, str] = field(default_factory=dict)
    takes_out: bool = False
    in_place: str | None = None
    observe: Callable[[Any, Arguments], tuple[np.ndarray, ...]] = _as_tuple
