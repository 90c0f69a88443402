"""The random choices behind a case."""

import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from lowbit.arrays import BFLOAT16

T = TypeVar("T")

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)
TEXTURES = ("normal", "normal", "outliers", "wide", "positive", "cancelling", "ties", "extremes")
# Integer types, each with indices that are far out of range.
_WIDE_INDICES = (("int32", [-(2**31), 2**31 - 1]), ("int64", [2**32 + 1, -(2**32)]))
_OTHER_INDICES = (("int8", [-128]), ("uint8", [255]), ("int16", [-256]), ("uint16", [2**16 - 1]), ("uint32", [2**31]))


def narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A cast from float64. For bfloat16 it goes through float32, as only some versions of ml_dtypes do themselves."""
    return (values.astype(np.float32) if dtype == BFLOAT16 else values).astype(dtype)


class Draw:
    """A stream that depends only on the seed, the op, the format and the case's index.

    Attributes:
        round_sizes: Set for some of the cases that replace refused ones, since many kernels take only whole tiles.
    """

    round_sizes = False

    def __init__(self, seed: int, op: str, format: str, index: int, stream: int = 0) -> None:
        self.format = format
        self.index = index
        series = [seed, zlib.crc32(op.encode()), zlib.crc32(format.encode())]
        self.random = np.random.default_rng([*series, index, stream])
        self._turns = np.random.default_rng([*series, 0, 1])

    def one_of(self, *options: T) -> T:
        return options[self.random.integers(len(options))]

    def in_turn(self, *options: T) -> T:
        """Like `one_of`, but every `len(options)` cases go through all the options.

        Every case must make its calls to this in the same order, so make none of them under a condition.
        """
        lap, place = divmod(self.index, len(options))
        order = np.random.default_rng([int(self._turns.integers(2**32)), lap]).permutation(len(options))
        return options[order[place]]

    def seldom(self, cases: int) -> bool:
        """True once in so many cases, by `in_turn`, but never in the first: that may be the only one of its format."""
        return self.in_turn(True, *[False] * (cases - 1)) and self.index > 0

    def sizes(self, drawn: T, *round_ones: T) -> T:
        return self.one_of(*round_ones) if self.round_sizes else drawn

    def chance(self, probability: float) -> bool:
        return bool(self.random.random() < probability)

    def float_dtype(self) -> np.dtype:
        return self.one_of(*FLOAT_DTYPES)

    def magnitudes(self, shape: Sequence[int], dtype: DTypeLike, most: int = 126) -> np.ndarray:
        """A `scale` for each row: powers of two from 2^-most to 2^most, or in float16 from subnormal to largest."""
        exponents = [-21, -12, 0, 7, 14] if dtype == np.float16 else [-most, -most // 2, -20, 0, 20, most // 2, most]
        return np.resize(2.0 ** self.random.permutation(exponents), shape)

    def floats(
        self,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        texture: str | None = None,
        scale: float | np.ndarray = 1.0,
        non_finite: bool = False,
    ) -> np.ndarray:
        """Values of about `scale`, in a texture from TEXTURES or "integers". `non_finite` adds a few NaNs and Infs."""
        dtype = self.float_dtype() if dtype is None else np.dtype(dtype)
        texture = texture or self.one_of(*TEXTURES)
        limits = ml_dtypes.finfo(dtype)
        largest, subnormal = float(limits.max), float(limits.smallest_subnormal)
        values = np.array(scale * self._texture(texture, tuple(shape))).clip(-largest, largest)
        if texture == "extremes":
            values = self.sprinkle(values, [0.0, -0.0, subnormal, -3 * subnormal, float(limits.tiny)], values.size // 8)
            values = self.sprinkle(values, [largest, -largest], 2)
        if non_finite:
            values = self.sprinkle(values, [np.nan, np.inf, -np.inf], self.one_of(1, 2, 3))
        return narrow(values, dtype)

    def indices(self, shape: Sequence[int], count: int, highest: int | None = None) -> np.ndarray:
        """Into `count` items, in any integer type. Some are out of range, or would be in range if cut to 32 bits."""
        dtype, far = self.one_of(*_WIDE_INDICES, self.one_of(*_OTHER_INDICES))
        limits = np.iinfo(dtype)
        edges = [edge for edge in (-1, count, count - 1, *far) if limits.min <= edge <= limits.max]
        return self.integers(shape, dtype, 0, min(count - 1 if highest is None else highest, limits.max), edges=edges)

    def integers(
        self, shape: Sequence[int], dtype: DTypeLike, low: int, high: int, *, edges: Sequence[int] = ()
    ) -> np.ndarray:
        """Uniform from `low` to `high` inclusive, but for some elements from `edges`: all, if there is room."""
        values = np.array(self.random.integers(low, high, tuple(shape), endpoint=True))
        if edges:
            quarter = (values.size + int(self.random.integers(4))) // 4
            values = self.sprinkle(values, edges, max(quarter, min(len(edges), values.size // 2)))
        return values.astype(dtype)

    def sprinkle(self, array: np.ndarray, specials: Sequence[float], count: int) -> np.ndarray:
        """A copy with up to `count` elements replaced by `specials`, which take turns."""
        array = np.array(array)
        if array.size:
            array.flat[self.random.integers(array.size, size=count)] = self.random.permutation(specials)  # repeats
        return array

    def _texture(self, texture: str, shape: tuple[int, ...]) -> np.ndarray:
        normal = self.random.standard_normal(shape)
        match texture:
            case "normal" | "extremes":
                return normal
            case "outliers":
                return normal * np.where(self.random.random(shape) < 0.01, 300, 1)
            case "wide":
                return np.ldexp(normal, self.random.integers(-12, 8, shape))
            case "positive":  # rounding errors pile up instead of cancelling
                return 1 + np.abs(normal)
            case "cancelling":
                return 64 * (1 - np.arange(normal.size).reshape(shape) % 2 * 2) + normal
            case "ties":
                return np.round(2 * normal) / 2
            case "integers":
                return np.round(normal)
        raise ValueError(f"texture is {texture!r}, but must be 'integers' or one of {', '.join(TEXTURES)}.")


class Refill(Draw):
    """Makes the choices of a Draw, but fills the arrays from another stream. So its call needs no new compiling."""

    def __init__(self, seed: int, op: str, format: str, index: int, refill: int) -> None:
        super().__init__(seed, op, format, index)
        self._values = Draw(seed, op, format, index, stream=1 + refill)

    # Each also draws the original array, which keeps the later choices the same.
    def floats(self, shape: Sequence[int], dtype: DTypeLike | None = None, **options: Any) -> np.ndarray:
        return self._values.floats(shape, super().floats(shape, dtype, **options).dtype, **options)

    def integers(self, *arguments: Any, **options: Any) -> np.ndarray:
        super().integers(*arguments, **options)
        return self._values.integers(*arguments, **options)
