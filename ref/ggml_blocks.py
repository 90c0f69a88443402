"""Where each GGML format keeps its integers. One statement per format serves both reading and writing."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, Integer, UInt8

from lowbit import code_tables
from lowbit.formats import BlockFormat

Fields = dict[str, UInt8[Array, "blocks _"]]


class Unpacked(NamedTuple):
    """A tensor's integers and scales. A weight is `scale · sub_scale · value(code) − minimum · sub_minimum`.

    What a format lacks is None. In a GGML format every array has the tensor's leading axes, and its last axis counts
    weights, blocks or sub-blocks. In a bitsandbytes format `scale` is flat, because blocks run across row ends.

    Attributes:
        codes: One per weight: the value itself where values are evenly spaced, otherwise an index into their table.
        scale: One per block.
        minimum: One per block. It is subtracted, so in `q4_1` and `q5_1` it is the negative of the stored `m`.
        sub_scales: One per sub-block.
        sub_minima: One per sub-block.
    """

    codes: Int32[Array, "..."]
    scale: Float32[Array, "..."]
    minimum: Float32[Array, "..."] | None = None
    sub_scales: Int32[Array, "..."] | None = None
    sub_minima: Int32[Array, "..."] | None = None


class Bits(NamedTuple):
    """Take `run` bytes of a field and read the lowest `width` bits of each, then the next `width` bits, and so on."""

    field: str
    width: int
    run: int

    def read(self, fields: Fields) -> Int32[Array, "blocks _"]:
        runs = rearrange(fields[self.field].astype(jnp.int32), "n (run byte) -> n run 1 byte", byte=self.run)
        return rearrange(runs >> self._shifts & 2**self.width - 1, "n run part byte -> n (run part byte)")

    def write(self, numbers: Int32[Array, "blocks _"]) -> UInt8[Array, "blocks _"]:
        parts = rearrange(numbers, "n (run part byte) -> n run part byte", part=8 // self.width, byte=self.run)
        runs = ((parts & 2**self.width - 1) << self._shifts).sum(axis=2)
        return rearrange(runs, "n run byte -> n (run byte)").astype(jnp.uint8)

    @property
    def _shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.width, dtype=np.int32)[:, None]


class Integers:
    """Integers whose bits are spread over fields, lowest first, and stored with `bias` added."""

    def __init__(self, *pieces: Bits, bias: int = 0, signed: bool = False) -> None:
        self.pieces, self.bias = pieces, bias
        self.count = 2 ** sum(piece.width for piece in pieces)
        self.lowest = -self.count // 2 if signed else -bias
        self.highest = self.lowest + self.count - 1

    def read(self, fields: Fields) -> Int32[Array, "blocks _"]:
        stored = self.pieces[-1].read(fields)
        for piece in reversed(self.pieces[:-1]):
            stored = stored << piece.width | piece.read(fields)
        # Wrapping into the range is what reads two's complement.
        return (stored - self.bias - self.lowest & self.count - 1) + self.lowest

    def write(self, numbers: Int32[Array, "blocks _"]) -> Fields:
        stored, fields = numbers + self.bias, {}
        for piece in self.pieces:
            fields[piece.field], stored = piece.write(stored), stored >> piece.width
        return fields


class NibblePairs:
    """A 4-bit scale and, above it, a 4-bit minimum in each byte of `s`."""

    lowest, highest = 0, 15

    def read(self, fields: Fields) -> Sequence[Int32[Array, "blocks 16"]]:
        pairs = fields["s"].astype(jnp.int32)
        return pairs & 15, pairs >> 4

    def write(self, scales: Int32[Array, "blocks 16"], minima: Int32[Array, "blocks 16"]) -> Fields:
        return {"s": (scales | minima << 4).astype(jnp.uint8)}


class SixBitPairs:
    """Eight 6-bit scales and minima in the 12 bytes of `s`. The last four keep their top bits above the first four."""

    lowest, highest = 0, 63

    def read(self, fields: Fields) -> Sequence[Int32[Array, "blocks 8"]]:
        scales, minima, rest = jnp.split(fields["s"].astype(jnp.int32), 3, axis=1)
        return (
            jnp.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
            jnp.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
        )

    def write(self, scales: Int32[Array, "blocks 8"], minima: Int32[Array, "blocks 8"]) -> Fields:
        firsts = [numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, minima)]
        rest = scales[:, 4:] & 15 | (minima[:, 4:] & 15) << 4
        return {"s": jnp.hstack([*firsts, rest]).astype(jnp.uint8)}


class Packing(NamedTuple):
    codes: Integers
    sub_scales: Integers | None = None
    sub_scales_and_minima: NibblePairs | SixBitPairs | None = None
    table: np.ndarray | None = None  # what the codes stand for, when not for themselves

    @property
    def levels(self) -> np.ndarray:
        """The value of each code, from the lowest code up."""
        values = np.arange(self.codes.lowest, self.codes.highest + 1) if self.table is None else self.table
        return values.astype(np.float32)


PACKINGS = {
    "q4_0": Packing(Integers(Bits("qs", 4, 16), bias=8)),
    "q4_1": Packing(Integers(Bits("qs", 4, 16))),
    "q5_0": Packing(Integers(Bits("qs", 4, 16), Bits("qh", 1, 1), bias=16)),
    "q5_1": Packing(Integers(Bits("qs", 4, 16), Bits("qh", 1, 1))),
    "q8_0": Packing(Integers(Bits("qs", 8, 1), signed=True)),
    "q2_k": Packing(Integers(Bits("qs", 2, 32)), sub_scales_and_minima=NibblePairs()),
    "q3_k": Packing(
        Integers(Bits("qs", 2, 32), Bits("qh", 1, 32), bias=4), Integers(Bits("sl", 4, 8), Bits("sh", 2, 4), bias=32)
    ),
    "q4_k": Packing(Integers(Bits("qs", 4, 32)), sub_scales_and_minima=SixBitPairs()),
    "q5_k": Packing(Integers(Bits("qs", 4, 32), Bits("qh", 1, 32)), sub_scales_and_minima=SixBitPairs()),
    "q6_k": Packing(Integers(Bits("qs", 4, 64), Bits("qh", 2, 32), bias=32), Integers(Bits("s", 8, 1), signed=True)),
    "iq4_nl": Packing(Integers(Bits("qs", 4, 16)), table=code_tables.IQ4),
    "iq4_xs": Packing(
        Integers(Bits("qs", 4, 16)), Integers(Bits("sl", 4, 1), Bits("sh", 2, 1), bias=32), table=code_tables.IQ4
    ),
    "mxfp4": Packing(Integers(Bits("qs", 4, 16)), table=code_tables.MXFP4),
}


def read_blocks(blocks: UInt8[Array, "blocks bytes"], format: BlockFormat) -> Unpacked:
    """Each array of the result has one row per block."""
    names, packing = format.layout.names or (), PACKINGS[format.name]
    fields = dict(zip(names, jnp.split(blocks, [format.offset(name) for name in names[1:]], axis=1)))
    scale = _read_half(fields["d"]) if "d" in fields else mxfp4_scale(fields["e"])
    parts = Unpacked(packing.codes.read(fields), scale)
    if packing.sub_scales_and_minima:
        sub_scales, sub_minima = packing.sub_scales_and_minima.read(fields)
        return parts._replace(minimum=_read_half(fields["m"]), sub_scales=sub_scales, sub_minima=sub_minima)
    if packing.sub_scales:
        return parts._replace(sub_scales=packing.sub_scales.read(fields))
    return parts._replace(minimum=-_read_half(fields["m"])) if "m" in fields else parts


def write_blocks(parts: Unpacked, format: BlockFormat) -> UInt8[Array, "blocks bytes"]:
    """The inverse of `read_blocks`. It rounds the scale and the minimum to their storage type."""
    packing = PACKINGS[format.name]
    fields = packing.codes.write(parts.codes)
    fields |= {"e": _mxfp4_exponent(parts.scale)} if format.name == "mxfp4" else {"d": _write_half(parts.scale)}
    if parts.minimum is not None:
        fields["m"] = _write_half(parts.minimum if packing.sub_scales_and_minima else -parts.minimum)
    if packing.sub_scales_and_minima:
        assert parts.sub_scales is not None and parts.sub_minima is not None
        fields |= packing.sub_scales_and_minima.write(parts.sub_scales, parts.sub_minima)
    elif packing.sub_scales:
        assert parts.sub_scales is not None
        fields |= packing.sub_scales.write(parts.sub_scales)
    return jnp.hstack([fields[name] for name in format.layout.names or ()])


def poisoned(parts: Unpacked, bad: Bool[Array, "blocks 1"], format: BlockFormat) -> Unpacked:
    """Make every weight of the bad blocks decode to a NaN or an Inf."""
    if format.name == "mxfp4":  # it has no NaN, but its largest value overflows under its largest scale
        largest = int(code_tables.MXFP4.argmax())
        return Unpacked(jnp.where(bad, largest, parts.codes), jnp.where(bad, 2.0**127, parts.scale))
    return parts._replace(scale=jnp.where(bad, jnp.nan, parts.scale))


def _read_half(field: UInt8[Array, "blocks 2"]) -> Float32[Array, "blocks 1"]:
    return lax.bitcast_convert_type(field, jnp.float16).astype(jnp.float32)[:, None]


def _write_half(x: Float32[Array, "blocks 1"]) -> UInt8[Array, "blocks 2"]:
    return lax.bitcast_convert_type(x[:, 0].astype(jnp.float16), jnp.uint8)


def mxfp4_scale(e: Integer[Array, "blocks 1"]) -> Float32[Array, "blocks 1"]:
    """2^(e − 128), built from bits because the two smallest are subnormal and arithmetic would flush them."""
    e = e.astype(jnp.int32)
    return lax.bitcast_convert_type(jnp.where(e < 2, e + 1 << 21, e - 1 << 23), jnp.float32)


def _mxfp4_exponent(scale: Float32[Array, "blocks 1"]) -> UInt8[Array, "blocks 1"]:
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    return jnp.where(bits < 1 << 23, bits >> 22, (bits >> 23) + 1).astype(jnp.uint8)
