"""Interprets a declaration: chooses a reader for each of its numbers, and derives what kernels need to know of it."""

import functools
import hashlib
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import triton.language as tl

from lowbit.arrays import BFLOAT16, cdiv
from lowbit.formats import FORMATS, Bits, BlockFormat, Float, Int, SideArray, Table, Trits
from lowbit.formats.nodes import Number, Stored
from lowbit.triton_kernels.formats import lattices, readers, sides, trits, tuned
from lowbit.triton_kernels.formats.constants import Constants
from lowbit.triton_kernels.formats.direct import read_direct, read_singly
from lowbit.triton_kernels.formats.loads import Field, run_loads
from lowbit.triton_kernels.formats.runs import SPAN
from lowbit.triton_kernels.formats.staging import STAGED_UNIT, read_staged

_GENERIC_READERS = {Int: readers.read_int, Float: readers.read_float, Table: readers.read_table}
_SMALL_CODE_READERS = (tuned.read_small_codes, tuned.read_small_table, lattices.read_lattice, trits.read_trits)
_SIXTEEN_BITS = (np.dtype(np.float16), BFLOAT16)
_WORDS = {8: tl.uint8, 16: tl.uint16, 32: tl.int32}


class Decoder(Constants):
    """The constant `F` of the kernels. `F.read(w, place, F)` gives a Run.

    Args:
        overhang: The kernel's tiles reach past the end of a row. Places there read the row's last block again, and the
            kernel must multiply it by zero or leave it out.
        singly: Rows end in mid-block.
        loads: How the packed bytes arrive. "plain" leaves that to Triton. "hidden" keeps the loads from its pipeliner,
            which would pass them through shared memory. "staged" reads what `staging.py` has copied, and "ragged" does
            so from a tensor whose size is no multiple of 16 bytes.
        flattened: The kernel takes the whole tensor as one row.
        unscaled: The weights come without their row's scale, and the kernel multiplies its sums by that.
    """

    def __init__(self, name: str, overhang: bool, singly: bool, loads: str, flattened: bool, unscaled: bool) -> None:
        format, staged = FORMATS[name], loads in ("staged", "ragged")
        partner, side_roles = _partner(format), ("scale",) if format.flat else tuple(format.side_arrays)
        parts = {role: _number(format, role, partner, side_roles) for role in format.parts}
        if unscaled:
            parts["scale"], side_roles = _number(format, "scale", partner, side_roles, sides.read_one), ()
        small_codes = parts["values"].read in _SMALL_CODE_READERS
        zero_point_in_minimum = parts["values"].read is tuned.read_small_codes and format.zero_point is not None
        side_columns = math.gcd(SPAN.value, *(parts[role].columns.value for role in side_roles))

        span_bytes = SPAN.value // format.block_size * format.block_bytes
        unit = max(STAGED_UNIT, format.block_size) if overhang else SPAN.value  # a staged row is a multiple of this
        most_skew = 16 - math.gcd(unit // format.block_size * format.block_bytes, 16)
        span_pieces = cdiv(span_bytes + most_skew, 16)
        factor_readers = (read for suits, read in tuned.FACTOR_READERS if suits(format))
        super().__init__(
            **parts,
            **{f"has_{role}": role in parts for role in ("signs", "zero_point", "sub_scale", "sub_minimum")},
            has_minimum="minimum" in parts or zero_point_in_minimum,
            zero_point_in_minimum=zero_point_in_minimum,
            read=read_staged if staged else read_singly if singly else read_direct,
            read_factors=next(factor_readers, readers.read_factors),
            small_codes=small_codes,
            zero=parts["values"].zero.value if small_codes else 0,
            largest_value=float(max(abs(format.code).max(), abs(format.levels).max())) if small_codes else None,
            exact=format.exact_product and format.exact_minimum,
            exact_within_range=format.exact_within_range,
            scale_fits=tuple(str(dtype) for dtype in _SIXTEEN_BITS if _holds(dtype, format.scale)),
            unscaled=unscaled,
            partner=partner,
            block_size=format.block_size,
            block_bytes=format.block_bytes,
            sub_block_size=format.sub_block_size,
            alignment=math.gcd(format.block_bytes, 16),
            sides=len(side_roles),
            side_roles=side_roles,
            side_columns=side_columns,
            unit=unit,
            span_bytes=span_bytes,
            span_pieces=span_pieces,
            pitch=16 * (span_pieces | 1),  # from one staged row to the next; an odd count spreads rows over the banks
            overhang=overhang,
            flattened=flattened and bool(format.side_arrays),
            hidden=loads == "hidden" or singly,
            staged=staged,
            ragged=loads == "ragged",
        )

    @property
    def cache_key(self) -> str:
        """For Triton's disk cache. No kernel calls a reader by name, so Triton would not notice a change in one."""
        return f"{self!r} {_source_hash()}"


def _holds(dtype: np.dtype, *factors: Number) -> bool:
    """Whether every product of these numbers is exact in `dtype`."""
    known = [each for each in factors if isinstance(each, Stored) and not getattr(each, "per_tensor", False)]
    if len(known) < len(factors) or sum(each.width for each in known) > 16:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        products = functools.reduce(np.multiply.outer, (each.entries for each in known))
        return np.array_equal(products.astype(dtype).astype(np.float32), products, equal_nan=True)


@functools.cache
def has_row_scale(format: BlockFormat) -> bool:
    """Whether a weight is a float16 number times a float32 scale that its whole row shares."""
    side_arrays = [(role, side.dtype, side.per[1]) for role, side in format.side_arrays.items()]
    return (
        side_arrays == [("scale", "float32", None)]
        and format.parts.keys() <= {"values", "scale", "sub_scale"}
        and _holds(np.dtype(np.float16), *(part for role, part in format.parts.items() if role != "scale"))
    )


def _partner(format: BlockFormat) -> int:
    """The distance between the two runs of 16 weights that share the most bytes."""
    piece = format.values.pieces[0]
    if not isinstance(piece, Bits):
        return 32
    strides = dict(enumerate(format.locate(piece).strides, format.values.group.bit_length() - 1))
    return min((16, 32, 64), key=lambda distance: abs(strides.get(distance.bit_length() - 1, math.inf)))


def _number(format: BlockFormat, role: str, partner: int, side_roles: tuple[str, ...], read: Any = None) -> Constants:
    """The constant `N` of the readers."""
    number: Number = format.parts[role]
    side = side_roles.index(role) if role in side_roles else None
    if not isinstance(number, Stored):
        return Constants(read=sides.read_absmax, load=sides.load_absmax, side=side, columns=format.sub_block_size)

    if isinstance(number, Int) and isinstance(number.pieces[0], Trits):
        return Constants(read=trits.read_trits, zero=number.zero, **trits.constants(format))

    tuned_readers = (read for suits, read in tuned.NUMBER_READERS if suits(format, number))
    constants: dict[str, Any] = {
        **{name: getattr(number, name, False) for name in ("zero", "signed", "dtype", "negated", "per_tensor")},
        "read": read or next(tuned_readers, _GENERIC_READERS[type(number)]),
        "side": side,
        "width": number.width,
        "mask": 2**number.width - 1,
        "piece_masks": tuple(2**piece.width - 1 for piece in number.pieces),
        "group": number.group,
        "pieces": len(number.pieces) if side is None else 0,
        "bits_below": tuple(itertools.accumulate((piece.width for piece in number.pieces), initial=0)),
        "table": None if isinstance(number, Float) else number.entries.tobytes(),
    }
    if constants["read"] is tuned.read_small_codes:
        shift, constants["zero"] = tuned.shift_and_zero(number) or (0, 0)
        constants["bits_below"] = tuple(shift + bits for bits in constants["bits_below"])
    elif constants["read"] is tuned.read_small_table:
        codes = (number.entries + lattices.ZERO).astype(np.uint8)
        constants |= {"zero": lattices.ZERO, "words": tuple(codes.view("<i4").tolist())}
    elif constants["read"] is lattices.read_lattice:
        constants |= {"zero": lattices.ZERO, **lattices.constants(format)}
    rows, columns = format.extent(number)
    if isinstance(number.pieces[0], SideArray):
        return Constants(
            **constants, load=sides.load_array, rows=rows or 0, columns=columns or 0, word=_WORDS[number.width]
        )
    assert columns is not None
    locations = (format.locate(piece) for piece in number.pieces if isinstance(piece, Bits))
    fields = tuple(Field(location, columns.bit_length() - 1, format.block_bytes, partner) for location in locations)
    return Constants(**constants, fields=fields, loads=lambda piece, *run: run_loads(fields[piece], *run))


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
