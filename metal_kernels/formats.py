"""Writes a format's declaration as a Metal struct, in terms of the readers in shaders/formats/decoder.h."""

import numpy as np

from lowbit.formats import Bits, BlockFormat, Float, Int, SideArray, Table
from lowbit.formats.declaration import Location, digits_of
from lowbit.formats.nodes import Stored

_PLACE = "Weights w, device const uchar* block, int i"
_WORDS = {8: "uchar", 16: "ushort", 32: "uint"}


def struct_name(format: BlockFormat) -> str:
    return f"format_{format.name}"


def struct_source(format: BlockFormat) -> str:
    """`value` and `values` give one and four from weight `i` of a block on, and the factors are for that weight."""
    tables = [
        f"constant constexpr uint {_table_name(format, role)}[] = {{{_as_words(part.table)}}};"
        for role, part in format.parts.items()
        if isinstance(part, Table) and not part.per_tensor
    ]
    signed = [role for role in ("values", "signs") if role in format.parts]
    scales, minima = ([role for role in format.factors if role.endswith(kind)] for kind in ("scale", "minimum"))
    functions = {
        f"float value({_PLACE})": [_number(format, role, "i") for role in signed],
        f"float4 values({_PLACE})": [_four_numbers(format, role) for role in signed],
        f"float scale({_PLACE}, ulong element)": [_number(format, role, "i") for role in scales],
        f"float minimum({_PLACE}, ulong element)": [_number(format, role, "i") for role in minima] or ["0.0f"],
    }
    constants = (
        f"SIZE = {format.block_size}, BYTES = {format.block_bytes}, "
        f"FLAT = {int(format.flat)}, EXACT = {int(format.exact_product)}"
    )
    members = [f"  static {head} {{ return {' * '.join(factors)}; }}" for head, factors in functions.items()]
    return "\n".join([*tables, f"struct {struct_name(format)} {{", f"  enum {{ {constants} }};", *members, "};\n"])


def _as_words(table: np.ndarray) -> str:
    return ", ".join(map(hex, table.view(np.uint32).flat))


def _table_name(format: BlockFormat, role: str) -> str:
    return f"table_{role}_of_{format.name}"


def _number(format: BlockFormat, role: str, index: str) -> str:
    """The float that `role` has for weight `index` of the block."""
    number = format.parts[role]
    if not isinstance(number, Stored):
        return "absmax(w, element)"
    if isinstance(array := number.pieces[0], SideArray):
        side, (rows, columns) = list(format.side_arrays).index(role), array.per
        code = f"array_entry<{_WORDS[array.width]}, {rows or 0}, {columns or 0}>(w, w.sides[{side}], element)"
    else:
        code = _joined(number, [_bits(format, number, piece, index) for piece in _bit_pieces(number)])
    return _meaning(format, role, number, code, index)


def _four_numbers(format: BlockFormat, role: str) -> str:
    number = format.parts[role]
    assert isinstance(number, Stored)
    if isinstance(number, Int):
        codes = _joined(number, [_four_codes(format, number, piece) for piece in _bit_pieces(number)])
        return f"float4({_integer(number, f'int4({codes})')})"
    return f"float4({', '.join(_number(format, role, f'(i + {j})') for j in range(4))})"


def _meaning(format: BlockFormat, role: str, number: Stored, code: str, index: str) -> str:
    if isinstance(number, Int):
        return f"float({_integer(number, f'int({code})')})"
    if isinstance(number, Float):
        return f"({'-' * number.negated}from_{number.dtype}({code}))"
    if isinstance(number, Table) and number.per_tensor:
        return f"float_at(w.sides[1], {code})"
    entry = code if number.group == 1 else f"{code} * {number.group} + {index} % {number.group}"
    return f"as_type<float>({_table_name(format, role)}[{entry}])"


def _integer(number: Int, code: str) -> str:
    return f"({code} ^ {-number.lowest}) - {-number.lowest}" if number.signed else f"{code} - {number.zero}"


def _bit_pieces(number: Stored) -> list[Bits]:
    return [piece for piece in number.pieces if isinstance(piece, Bits)]


def _joined(number: Stored, pieces: list[str]) -> str:
    below = np.cumsum([0, *(piece.width for piece in number.pieces)])
    return f"({' | '.join(f'{piece} << {shift}u' if shift else piece for piece, shift in zip(pieces, below))})"


def _bits(format: BlockFormat, number: Stored, piece: Bits, index: str) -> str:
    location = format.locate(piece)
    most_bytes = (int((location.positions % 8).max()) + piece.width + 7) // 8
    return f"bits<{piece.width}, {most_bytes}>(block, {_position(format, number, location, index)})"


def _four_codes(format: BlockFormat, number: Stored, piece: Bits) -> str:
    location = format.locate(piece)
    if location.strides[:2] == (8, 16) and (location.positions % 8).max() + piece.width <= 8:
        return f"four_in_bytes<{piece.width}>(block, {_position(format, number, location, 'i')})"
    return f"uint4({', '.join(_bits(format, number, piece, f'(i + {j})') for j in range(4))})"


def _position(format: BlockFormat, number: Stored, location: Location, index: str) -> str:
    shared_bits = (format.extent(number).columns or 1).bit_length() - 1
    digits = digits_of(dict(enumerate(location.strides, shared_bits)))
    return " + ".join(
        [str(location.start), *(f"({index} >> {bit} & {mask}) * {stride}" for bit, mask, stride in digits)]
    )
