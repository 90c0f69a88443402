"""What the suite needs to know about an op: what to draw, and what results are allowed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lowbit import ops
from lowbit.arrays import describe
from lowbit.conformance.draw import Draw
from lowbit.conformance.plain import Plain

Arguments = dict[str, Any]

OPS: dict[str, "Op"] = {}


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
    """An op's cases and bound, as `register_cases` takes them. Seeds, layouts and reports belong to the runner."""

    name: str
    cases: Callable[[Draw], Arguments]
    expect: Callable[..., Sequence[tuple[Expected, ...]]]
    count: int = 12
    formats: Collection[str] = ()
    axes: Mapping[str, str] = field(default_factory=dict)
    plain: Callable[[Plain], Arguments] | None = None
    tiled: Mapping[str, int] = field(default_factory=dict)
    observe: Callable[[Any, Arguments], tuple[np.ndarray, ...]] = _as_tuple

    @property
    def definition(self) -> ops.Op[...]:
        return ops.OPS[self.name]


def register_cases(
    op: ops.Op[...], cases: Callable[[Draw], Arguments], expect: Callable[..., Any], **options: Any
) -> Op:
    """Adds an op to the suite. `docs/reference/new_ops.md` has an example.

    Args:
        op: What `lowbit.op` gave.
        cases: Draws keyword arguments: NumPy arrays and dtypes, QuantizedTensors, plain values, and lists or tuples.
        expect: Takes those arguments and gives a list that holds one tuple, with an `Expected` for each output and
            then for each mutated argument. If the op permits several roundings, the list has a tuple for each, and a
            result must match one of them as a whole.

    Keyword Args:
        count: The number of cases in the quick profile, for each of 16 formats if the op has formats.
        formats: The formats that `draw.format` goes through. `lowbit.FORMATS` includes those registered later.
        axes: Names for each array argument's last axes, so that the shrinker cuts alike those that must agree.
            "|" separates the forms of an argument that has several. An axis named `k` is cut in whole blocks.
        plain: Gives the arguments of an ordinary call, for the large profile, `lowbit bench` and the mutant study.
        tiled: For the large profile. Each key names arguments to repeat along their first axis, and its value is the
            axis along which the outputs then repeat, as in `{"x positions": 0}`.
        observe: Turns a backend's result, already on the host, and the arguments into the arrays that `expect`
            describes. An op that returns packed weights needs one.
    """
    if not isinstance(op, ops.Op):
        raise TypeError(f"register_cases: op is {describe(op)}, but must be what lowbit.op gives.")
    context = f"register_cases ({op.name})"
    if op.name in OPS and is_built_in(op):
        raise ValueError(f"{context}: the cases of a built-in op cannot be replaced.")
    made = Op(op.name, cases, expect, **options)
    if not isinstance(made.count, int) or made.count < 1:
        raise ValueError(f"{context}: count is {made.count!r}, but must be an integer from 1 up.")
    for name in (*made.axes, *" ".join(made.tiled).split()):
        if name not in op.names:
            raise ValueError(f"{context}: {name!r} is not among the parameters, {', '.join(op.names)}.")
    if made.tiled and made.plain is None:
        raise ValueError(f"{context}: tiled repeats the arguments that plain gives, so it needs plain.")
    OPS[op.name] = made
    return made


def is_built_in(op: ops.Op[...]) -> bool:
    return op.definition.__module__.startswith("lowbit.ops.")
