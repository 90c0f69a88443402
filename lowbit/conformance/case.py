"""A case is data: an op, NumPy inputs, arguments and a memory layout."""

import copy
import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lowbit import ops
from lowbit.arrays import FLOATS, describe, dtype_name
from lowbit.conformance.draw import Draw, Refill
from lowbit.conformance.memory import LAYOUTS, WRITABLE_LAYOUTS
from lowbit.conformance.op import Arguments, Op
from lowbit.ops.trees import map_arrays
from lowbit.tensor import QuantizedTensor

IN_PLACE = "in place"
REDRAW_STRIDE = 1_000_003  # more than the cases of a run


class Tiling(NamedTuple):
    """Some arguments are repeated along their first axis, so that the outputs repeat along `output_axis`."""

    arguments: tuple[str, ...]
    copies: int
    output_axis: int


@dataclass(frozen=True)
class Case:
    """One call that every backend makes on the same bytes.

    Attributes:
        label: Tells the case from the others of its op and format.
        layouts: By argument name, for those that are not contiguous. It holds for every array in that argument.
        out: The layout of `out=`, IN_PLACE, or None to let the op allocate its result.
        repeat: Whether to call twice and compare the bits. On a GPU every case does.
        gpu_only: Too large for a backend that is interpreted or emulated.
        graph: Whether a backend on CUDA also replays the call as a graph.
        tiling: How the call grows on the device, for sizes that the reference cannot take.
    """

    op: str
    format: str
    label: str
    arguments: Arguments
    layouts: dict[str, str] = field(default_factory=dict)
    out: str | None = None
    repeat: bool = False
    gpu_only: bool = False
    graph: bool = False
    tiling: Tiling | None = None

    @property
    def dtype(self) -> str:
        """The float type that the case is filed under: its first float input's, or else the one it asks for."""
        dtypes = [array.dtype for array in leaves(self.arguments) if isinstance(array, np.ndarray)]
        names = map(dtype_name, [*dtypes, self.arguments.get("out_dtype")])
        return next((name for name in names if name in FLOATS), "float32")

    def __str__(self) -> str:
        parts = [
            f"{name}={_summary(value)}" + (f" ({self.layouts[name]})" if name in self.layouts else "")
            for name, value in self.arguments.items()
        ]
        if self.out:
            parts.append(f"out ({self.out})")
        if self.tiling:
            parts.append(f"{self.tiling.copies} copies of {' and '.join(self.tiling.arguments)}")
        return ", ".join(parts)

    def digest(self) -> str:
        """A hash of the call and of all its bytes."""
        digest = hashlib.sha256(f"{self.op} {self} {self.repeat} {self.graph}".encode())
        for array in arrays_in(self.arguments):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def specs(self) -> Any:
        """The shapes and dtypes of the results, by the op's definition."""
        definition = ops.OPS[self.op]
        call = definition.signature.bind(**self.arguments)
        call.apply_defaults()
        return definition.check([call.arguments[name] for name in definition.names])

    def validate(self, op: Op) -> None:
        """Raise ValueError or TypeError unless every backend should accept the call."""
        self.specs()
        outs = (None, *WRITABLE_LAYOUTS * op.definition.takes_out, *[IN_PLACE] * bool(op.definition.in_place))
        if not set(self.layouts.values()) <= set(LAYOUTS) or self.out not in outs:
            raise ValueError(f"{op.name} has no layouts {self.layouts} with out {self.out!r}.")
        if not all(isinstance(text, str) for text in (self.format, self.label)):
            raise TypeError(f"the format and the label are {self.format!r} and {self.label!r}, but must be text.")
        if self.tiling and not (set(self.tiling.arguments) <= set(self.arguments) and self.tiling.copies > 0):
            raise ValueError(f"{op.name} cannot be tiled as {self.tiling}.")


@dataclass(frozen=True)
class Recipe:
    """Makes a case when called. `make` is small and picklable, so that a worker makes the arrays itself.

    Attributes:
        backend: The number of the only backend that is to run it.
        candidates: Takes the place of `make`: the first of these that the backend accepts is the case.
    """

    op: str
    format: str
    make: Callable[[], Case]
    backend: int | None = None
    candidates: Callable[[], Iterable[Callable[[], Case]]] | None = None

    @classmethod
    def of(cls, case: Case) -> "Recipe":
        return cls(case.op, case.format, functools.partial(copy.copy, case))

    def __call__(self) -> Case:
        return self.make()


def draw_case(op: Op, format: str, seed: int, index: int, refill: int = 0, redraw: int = 0) -> Case:
    """A `refill` other than 0 gives the same call on other values, and a `redraw` another call to stand in for it."""
    place = seed, op.name, format, index + redraw * REDRAW_STRIDE
    draw = Refill(*place, refill) if refill else Draw(*place)
    draw.round_sizes = redraw % 2 == 1
    arguments, definition = op.cases(draw), op.definition
    # The chance that an argument is not contiguous, and what it is then. Only "strided" gives a vector a stride.
    plain, mixed = (0.0, ()), (0.6, LAYOUTS[1:])
    chance, choices = draw.in_turn(plain, plain, mixed, mixed, mixed, (1.0, ("strided",)))
    layouts = {}
    for name, value in arguments.items():
        if arrays_in(value) and draw.chance(chance):
            packed = any(isinstance(leaf, QuantizedTensor) for leaf in leaves(value))
            allowed = [layout for layout in choices if name not in definition.mutates or layout in WRITABLE_LAYOUTS]
            layouts[name] = draw.one_of(*(("misaligned", "padded") if packed else allowed))
        if layouts.get(name) == "broadcast":
            arguments[name] = map_arrays(repeat_first, value)
    out = draw.one_of(*WRITABLE_LAYOUTS) if definition.takes_out and draw.chance(0.6) else None
    if definition.in_place and layouts.get(definition.in_place) != "broadcast" and draw.chance(0.3):
        out = IN_PLACE
    label = f"case {index}" + f", redraw {redraw}" * bool(redraw) + f", refill {refill}" * bool(refill)
    case = Case(op.name, format, label, arguments, layouts, out, graph=index % 4 == 1 and not refill)
    # Rounding to 16 bits mostly hides a change in the order of a sum.
    return replace(case, repeat=draw.chance(0.35 if case.dtype == "float32" else 0.1))


def arrays_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, value)
    return found


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """As `map_arrays`, but a QuantizedTensor is converted whole."""
    if isinstance(value, dict):
        return {name: map_leaves(convert, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(convert, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return convert(value) if isinstance(value, QuantizedTensor) else map_arrays(convert, value)


def leaves(value: Any) -> list[Any]:
    """The arrays and QuantizedTensors in it."""
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def repeat_first(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array[:1], array.shape).copy() if array.ndim else array


def _summary(value: Any) -> str:
    if isinstance(value, QuantizedTensor):
        return f"{value.format}{list(value.shape)}"
    if isinstance(value, np.ndarray):
        return describe(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_summary, value))}]"
    return str(value)
