"""Works out, at compile time, which words hold a run's numbers and how to shift them out.

A number's position in its block is a sum over the bits of its weight's index. A bit below the run's length tells the
run's numbers apart. A bit of STEP adds a constant. Any other may be set in `column`, which differs between threads: its
whole bytes go into the address, and the rest into a shift.

A chunk is as many consecutive numbers as one 32-bit word can hold, wherever the run lies.
"""

import functools
import math
from typing import NamedTuple

from lowbit.formats.declaration import RUN, Location, digits_of
from lowbit.triton_kernels.formats.constants import Constants


class Field(NamedTuple):
    """The `Bits` at `location`, of which `2**shared_bits` consecutive weights share a number."""

    location: Location
    shared_bits: int
    block_bytes: int
    partner: int


@functools.cache
def run_loads(field: Field, step: int, length: int) -> Constants:
    """The constants that `blocks.chunks` reads."""
    (start, width, _), strides = field.location, dict(enumerate(field.location.strides, field.shared_bits))
    inner = [stride for bit, stride in strides.items() if 1 << bit < length]
    start += sum(stride for bit, stride in strides.items() if step >> bit & 1)
    known = step | length - 1 | (field.partner if length == RUN else 0)
    by_column = {bit: stride for bit, stride in strides.items() if not known >> bit & 1}
    byte_strides = {bit: int(stride / 8) for bit, stride in by_column.items()}
    shifts = {bit: stride - 8 * byte_strides[bit] for bit, stride in by_column.items()}

    for chunk_bits in range(len(inner), -1, -1):
        within, firsts = inner[:chunk_bits], Location(start, width, tuple(inner[chunk_bits:])).positions.tolist()
        back, ahead = _reach([*within, *shifts.values()])
        origins = [(first + back) // 8 for first in firsts]
        sizes = [-(-(first + ahead + width) // 8) - origin for first, origin in zip(firsts, origins)]
        if max(sizes) <= 4:
            break
    first_shifts = [first + _reach(within)[0] - 8 * origin for first, origin in zip(firsts, origins)]
    is_dense = origins == list(range(origins[0], origins[0] + 4 * len(origins), 4)) and len(set(first_shifts)) == 1
    return Constants(
        strides=tuple(within),
        chunk_bits=chunk_bits,
        count=len(origins),
        origins=tuple(origins),
        sizes=tuple(sizes),
        shifts=tuple(first_shifts),
        dense=is_dense and min(sizes) == 4,
        alignment=math.gcd(16, field.block_bytes, *byte_strides.values()),
        room=field.block_bytes - _reach(list(byte_strides.values()))[1],
        word_terms=digits_of({bit: stride for bit, stride in byte_strides.items() if stride % 4 == 0}),
        byte_terms=digits_of({bit: stride for bit, stride in byte_strides.items() if stride % 4}),
        shift_terms=digits_of(shifts),
    )


def _reach(strides: list[int]) -> tuple[int, int]:
    """The least and the greatest sum of some of them."""
    return sum(min(stride, 0) for stride in strides), sum(max(stride, 0) for stride in strides)
