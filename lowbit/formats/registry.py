"""The formats that this process knows, by name."""

import re
from dataclasses import replace
from typing import Any

from lowbit.arrays import describe
from lowbit.formats.declaration import BlockFormat
from lowbit.formats.description import format_from, same_storage
from lowbit.formats.families import family_member
from lowbit.formats.validation import validate

_PRESET = re.compile(r"(q[2-6]_k)_(s|m|l|xl)")


class _Formats(dict[str, BlockFormat]):
    """It lists the registered formats, but also has every member of a family."""

    def __missing__(self, name: str) -> BlockFormat:
        if not isinstance(name, str) or (format := family_member(name)) is None:
            raise KeyError(name)
        return format

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and family_member(name) is not None)


FORMATS: dict[str, BlockFormat] = _Formats()
BLOCK_FORMATS: dict[str, BlockFormat] = {}  # those that GGUF files hold


def register_format(format: BlockFormat) -> BlockFormat:
    """Makes a format's name work in every op, backend, layer and command. Gives the format back.

    Tensors know their format by its name, so a name keeps its meaning: registering it again may change only the rule
    and the oracle. A declaration that cannot work raises TypeError or ValueError, with the reason.
    """
    if not isinstance(format, BlockFormat):
        raise TypeError(f"register_format: format is {describe(format)}, but must be a BlockFormat.")
    try:
        validate(format)
        _check_identity(format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"register_format ({format.name!r}): {error}") from None
    FORMATS[format.name] = format
    if format.type_id is not None:
        BLOCK_FORMATS[format.name] = format
    return format


def register_described(description: Any) -> BlockFormat:
    """For a format that a saved file describes. If it is registered already, it keeps its rule and its oracle."""
    format = format_from(description)
    if str(format.name) in FORMATS and same_storage(FORMATS[format.name], format):
        return FORMATS[format.name]
    return register_format(replace(format, rule="nearest_entry" if format.flat else _rule_was_not_saved))


def _rule_was_not_saved(x: Any, format: BlockFormat) -> Any:
    raise ValueError(f"quantize: {format.name} came from a saved file, which says only how to decode. Register it.")


def find_format(name: object, context: str) -> BlockFormat:
    """The format of that name, in any letter case. `context` starts the error message."""
    if not isinstance(name, str):
        raise TypeError(f"{context}: format is {name!r}, but must be a name such as 'q5_k'.")
    if name.lower() not in FORMATS and (preset := _PRESET.fullmatch(name.lower())):
        raise ValueError(
            f"{context}: {name!r} is a preset of llama.cpp, which mixes several formats. Name one format, such as "
            f"{preset[1]}, or let `lowbit quantize --bits` choose a mix."
        )
    if name.lower() not in FORMATS:
        raise ValueError(
            f"{context}: format is {name!r}, but must be one of {', '.join(FORMATS)}, or a variant such as int3_g32. "
            "For a format of your own, import its file first, or pass it to a command as --plugin."
        )
    return FORMATS[name.lower()]


def _check_identity(format: BlockFormat) -> None:
    known = FORMATS.get(format.name) or family_member(format.name) or format
    if not same_storage(known, format) or known.type_id != format.type_id:
        raise ValueError("the name already stands for other storage, which existing tensors use. Choose a new name.")
    if format.type_id is None:
        return
    if format.flat or format.side_arrays:
        raise ValueError("a format with a type_id must keep everything in its blocks, as GGUF does.")
    for other in BLOCK_FORMATS.values():
        if other.type_id == format.type_id and other is not known:
            raise ValueError(f"type_id {format.type_id} is that of {other.name}.")
