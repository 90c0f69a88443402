"""Cuts a tensor into the tiles that share a scale, which is how quantisers see it. Works on NumPy and JAX arrays."""

import math
from dataclasses import dataclass

from lowbit.arrays import AnyArray, cdiv
from lowbit.formats.declaration import BlockFormat, tiles_of
from lowbit.formats.nodes import Extent, Stored


def spread(array: AnyArray, extent: Extent, shape: tuple[int, ...]) -> AnyArray:
    """An array with a number for each `extent`, as one with a number for each weight."""
    for axis, per in zip((-1, -2)[: len(shape)], extent[::-1]):
        array = array.repeat(per or shape[axis], axis)
    return array[tuple(map(slice, shape))]


@dataclass(frozen=True)
class Groups:
    """Of a tensor of `shape`, in a format that is not flat. A tile at the edge is filled up with zeros."""

    format: BlockFormat
    shape: tuple[int, ...]

    @property
    def tile(self) -> tuple[int, int]:
        extents = [self.format.extent(part) for part in self.format.parts.values() if isinstance(part, Stored)]
        units = (math.lcm(*(size or 1 for size in sizes)) for sizes in zip(*extents))
        whole = (cdiv(max(size, 1), unit) * unit for size, unit in zip((1, *self.shape)[-2:], units))
        rows, columns = (per or size for per, size in zip(self._extent, whole))
        return rows, columns

    def numbers_in_tile(self, extent: Extent) -> tuple[int, int]:
        """Down and across, for a part that has a number for each `extent`."""
        rows, columns = (size // (per or size) for size, per in zip(self.tile, extent))
        return rows, columns

    def split(self, x: AnyArray) -> AnyArray:
        """`[rows of tiles, tiles in a row, weights]`."""
        (rows, columns), (matrices, down, across) = self.tile, self._counts
        x = x.reshape(matrices, *(1, *self.shape)[-2:])
        padding = [(0, 0), (0, down * rows - x.shape[1]), (0, across * columns - x.shape[2])]
        tiles = x.__array_namespace__().pad(x, padding).reshape(matrices * down, rows, across, columns)
        return tiles.transpose(0, 2, 1, 3).reshape(matrices * down, across, rows * columns)

    def join(self, array: AnyArray, extent: Extent) -> AnyArray:
        """From a row of numbers for each tile, the array that has one for each `extent` of the tensor."""
        (rows, columns), (matrices, down, across) = self.numbers_in_tile(extent), self._counts
        whole = array.reshape(matrices, down, across, rows, columns).transpose(0, 1, 3, 2, 4)
        *_, n, k = tiles_of((1, *self.shape), extent)
        return whole.reshape(matrices, down * rows, across * columns)[:, :n, :k].reshape(tiles_of(self.shape, extent))

    @property
    def scale(self) -> Stored:
        assert isinstance(self.format.scale, Stored)
        return self.format.scale

    @property
    def _extent(self) -> Extent:
        return self.format.extent(self.scale)

    @property
    def _counts(self) -> tuple[int, int, int]:
        *outer, down, across = tiles_of((1, *self.shape), self._extent)
        return math.prod(outer), down, across
