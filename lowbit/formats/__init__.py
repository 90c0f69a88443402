"""Formats as data. `docs/reference/declarations.md` says how to declare one."""

from lowbit.formats import builtin  # noqa: F401
from lowbit.formats.declaration import BlockFormat
from lowbit.formats.nodes import Absmax, Bits, Float, Int, SideArray, Table, Trits
from lowbit.formats.registry import BLOCK_FORMATS, FORMATS, find_format, register_format

__all__ = [
    "BLOCK_FORMATS",
    "FORMATS",
    "Absmax",
    "Bits",
    "BlockFormat",
    "Float",
    "Int",
    "SideArray",
    "Table",
    "Trits",
    "find_format",
    "register_format",
]
