"""The constants of the GGUF container, for both reading and writing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lowbit.arrays import BFLOAT16

MAGIC = b"GGUF"
MAX_RANK = 4

STRING, ARRAY = 8, 9
NUMBER_TYPES = {
    type_id: np.dtype(code)
    for type_id, code in zip(
        (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), ("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "<u8", "<i8", "<f8")
    )
}

DENSE_TYPES: dict[int, np.dtype] = {
    0: np.dtype("<f4"),
    1: np.dtype("<f2"),
    24: np.dtype("i1"),
    25: np.dtype("<i2"),
    26: np.dtype("<i4"),
    27: np.dtype("<i8"),
    28: np.dtype("<f8"),
    30: BFLOAT16,
}

# Some vocabularies hold tokens that are not UTF-8, and must be written back as they were.
TEXT_ERRORS = "surrogateescape"


def alignment_of(metadata: Mapping[str, Any]) -> int:
    """The number of bytes that each tensor's start is a multiple of."""
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) not in (int, np.uint32) or not 0 < alignment <= 2**30 or alignment & alignment - 1:
        raise ValueError(f"general.alignment is {alignment!r:.40}, but must be a uint32 power of two.")
    return int(alignment)
