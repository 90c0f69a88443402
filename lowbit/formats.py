"""The table of formats: what a block holds, and the code tables. Backends take their offsets and sizes from here."""

from dataclasses import dataclass

import numpy as np

from lowbit import code_tables


@dataclass(frozen=True)
class BlockFormat:
    """A GGML format. Each row is a whole number of blocks, and a block carries its own scales."""

    name: str
    type_id: int  # in GGUF files
    block_size: int
    sub_block_size: int  # weights that share a scale
    layout: np.dtype

    @property
    def block_bytes(self) -> int:
        return self.layout.itemsize

    def offset(self, field: str) -> int:
        """Where a field starts, in bytes from the start of its block."""
        assert self.layout.fields is not None
        return self.layout.fields[field][1]


@dataclass(frozen=True, eq=False)
class TableFormat:
    """A bitsandbytes format. Element i of the flattened tensor is `code[q[i]] * absmax[i // block_size]`."""

    name: str
    bits: int
    code: np.ndarray  # the default table; a tensor carries its own

    def nested_block_size(self, block_size: int) -> int:
        """How many scales bitsandbytes puts in a second-level block."""
        return 256 if self.bits == 4 else block_size


def _layout(**fields: int | tuple[str, int]) -> np.dtype:
    """Fields in storage order. A bare number is that many unsigned bytes."""
    return np.dtype([(name, ("u1", kind) if isinstance(kind, int) else kind) for name, kind in fields.items()])


_HALF = ("<f2", 1)

# d scales the codes and m is, or scales, the offset. qs and qh are the low and high bits of the codes.
# s holds the sub-blocks' integer scales, or sl and sh their low and high bits. e is a power-of-two scale.
BLOCK_FORMATS = {
    row.name: row
    for row in (
        BlockFormat("q4_0", 2, 32, 32, _layout(d=_HALF, qs=16)),
        BlockFormat("q4_1", 3, 32, 32, _layout(d=_HALF, m=_HALF, qs=16)),
        BlockFormat("q5_0", 6, 32, 32, _layout(d=_HALF, qh=4, qs=16)),
        BlockFormat("q5_1", 7, 32, 32, _layout(d=_HALF, m=_HALF, qh=4, qs=16)),
        BlockFormat("q8_0", 8, 32, 32, _layout(d=_HALF, qs=("i1", 32))),
        BlockFormat("q2_k", 10, 256, 16, _layout(s=16, qs=64, d=_HALF, m=_HALF)),
        BlockFormat("q3_k", 11, 256, 16, _layout(qh=32, qs=64, sl=8, sh=4, d=_HALF)),
        BlockFormat("q4_k", 12, 256, 32, _layout(d=_HALF, m=_HALF, s=12, qs=128)),
        BlockFormat("q5_k", 13, 256, 32, _layout(d=_HALF, m=_HALF, s=12, qh=32, qs=128)),
        BlockFormat("q6_k", 14, 256, 16, _layout(qs=128, qh=64, s=("i1", 16), d=_HALF)),
        BlockFormat("iq4_nl", 20, 32, 32, _layout(d=_HALF, qs=16)),
        BlockFormat("iq4_xs", 23, 256, 32, _layout(d=_HALF, sh=2, sl=4, qs=128)),
        BlockFormat("mxfp4", 39, 32, 32, _layout(e=1, qs=16)),
    )
}

TABLE_FORMATS = {
    row.name: row
    for row in (
        TableFormat("nf4", 4, code_tables.NF4),
        TableFormat("fp4", 4, code_tables.FP4),
        TableFormat("int8", 8, code_tables.DYNAMIC_MAP),
    )
}

FORMATS: dict[str, BlockFormat | TableFormat] = {**BLOCK_FORMATS, **TABLE_FORMATS}

TABLE_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
DEFAULT_TABLE_BLOCK_SIZE = 64


def find_format(name: object, context: str) -> BlockFormat | TableFormat:
    """The format of that name, in any letter case. `context` starts the error message."""
    if not isinstance(name, str):
        raise TypeError(f"{context}: format is {name!r}, but must be a name such as 'q5_k'.")
    if name.lower() not in FORMATS:
        raise ValueError(f"{context}: format is {name!r}, but must be one of {', '.join(FORMATS)}.")
    return FORMATS[name.lower()]
