"""Parses the header of a GGUF file, checking every count and offset against the file's size before using it."""

import itertools
import math
import mmap
from typing import Any, NamedTuple

import numpy as np

from lowbit.formats import BLOCK_FORMATS
from lowbit.io.gguf_types import ARRAY, DENSE_TYPES, MAGIC, MAX_RANK, NUMBER_TYPES, STRING, TEXT_ERRORS, alignment_of

# Far above real use: a vocabulary of 262,144 tokens makes a header of 16 MB. They keep a false count in a large file
# from costing minutes.
MAX_HEADER_BYTES = 2**27
MAX_ITEMS = 2**22
MAX_ELEMENTS = 2**56


class Record(NamedTuple):
    name: str
    type_id: int
    format: str
    shape: tuple[int, ...]
    start: int
    nbytes: int | None  # None when the type is unknown


class Header(NamedTuple):
    metadata: dict[str, Any]
    records: list[Record]  # each starts at a position in the file, and ends inside it


def parse_header(file: bytes | mmap.mmap) -> Header:
    """Raises ValueError, with a message that reads well after the file's name."""
    if file[:4] != MAGIC:
        raise ValueError(f"not a GGUF file: it starts with {file[:24]!r}, not {MAGIC!r}.")
    cursor = _Cursor(file, len(MAGIC))
    version = cursor.integer(4, "the version")
    if version and not version & 0xFFFF:
        raise ValueError("the file is big-endian, but only little-endian GGUF is supported.")
    if version not in (2, 3):
        raise ValueError(f"the GGUF version is {version}, but must be 2 or 3.")
    tensor_count = cursor.count(24, "the list of tensors")
    key_count = cursor.count(13, "the list of metadata keys")

    metadata: dict[str, Any] = {}
    for index in range(key_count):
        key = cursor.string(f"the name of metadata key {index}")
        if key in metadata:
            raise ValueError(f"metadata key {key!r:.100} appears twice.")
        metadata[key] = _value(cursor, f"metadata key {key!r:.100}")

    records: dict[str, Record] = {}
    for index in range(tensor_count):
        record = _record(cursor, cursor.string(f"the name of tensor {index}"))
        if record.name in records:
            raise ValueError(f"tensor {record.name!r:.100} appears twice.")
        records[record.name] = record
    return Header(metadata, _place(list(records.values()), cursor.position, alignment_of(metadata), len(file)))


class _Cursor:
    """Reads forwards. `what` names the thing being read, for the error if it does not fit."""

    def __init__(self, file: bytes | mmap.mmap, position: int) -> None:
        self.file, self.position = file, position
        self.end = min(len(file), MAX_HEADER_BYTES)

    def take(self, size: int, what: str) -> bytes:
        start = self.position
        if start + size > self.end:
            raise self._overrun(size, what)
        self.position += size
        return self.file[start : self.position]

    def integer(self, size: int, what: str) -> int:
        return int.from_bytes(self.take(size, what), "little")

    def string(self, what: str) -> str:
        return self.take(self.integer(8, what), what).decode("utf-8", TEXT_ERRORS)

    def count(self, least_item_bytes: int, what: str) -> int:
        count = self.integer(8, what)
        if self.position + count * least_item_bytes > len(self.file):
            raise self._overrun(count * least_item_bytes, f"{what}, with {count:,} items,")
        if count > MAX_ITEMS:
            raise ValueError(f"{what} has {count:,} items, but the limit is {MAX_ITEMS:,}.")
        return count

    def _overrun(self, size: int, what: str) -> ValueError:
        if self.position + size > len(self.file):
            return _truncated(what, self.position + size, len(self.file))
        return ValueError(f"{what} would take the header past its limit of {MAX_HEADER_BYTES:,} bytes.")


def _truncated(what: str, end: int, file_size: int) -> ValueError:
    return ValueError(f"{what} runs to byte {end:,}, but the file has {file_size:,}. It is truncated or damaged.")


def _value(cursor: _Cursor, what: str) -> Any:
    """A Python value where `save_gguf` would give it the same type again, otherwise a NumPy one."""
    type_id = cursor.integer(4, what)
    if type_id == STRING:
        return cursor.string(what)
    if type_id != ARRAY:
        number = _numbers(cursor, type_id, 1, what)[0]
        return number.item() if isinstance(number, np.uint32 | np.float32 | np.bool_) else number
    item_type = cursor.integer(4, what)
    if item_type == STRING:
        return [cursor.string(what) for _ in range(cursor.count(8, what))]
    return _numbers(cursor, item_type, cursor.count(1, what), what)


def _numbers(cursor: _Cursor, type_id: int, count: int, what: str) -> np.ndarray:
    if type_id not in NUMBER_TYPES:
        raise ValueError(f"{what} holds values of type {type_id}, which is neither a number nor a string.")
    dtype = NUMBER_TYPES[type_id]
    return np.frombuffer(cursor.take(count * dtype.itemsize, what), dtype)


def _record(cursor: _Cursor, name: str) -> Record:
    """The record's `start` still counts from the start of the data."""
    what = f"tensor {name!r:.100}"
    rank = cursor.integer(4, what)
    if rank > MAX_RANK:
        raise ValueError(f"{what} has {rank} dimensions, but GGUF allows {MAX_RANK}.")
    shape = tuple(reversed([cursor.integer(8, what) for _ in range(rank)]))
    if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise ValueError(f"{what} has shape {list(shape)}, which no file can hold.")
    type_id, start = cursor.integer(4, what), cursor.integer(8, what)
    format, block_size, block_bytes = _tensor_type(type_id)
    if (shape or (1,))[-1] % block_size:
        raise ValueError(
            f"{what} has shape {list(shape)}, but a {format} row must be a whole number of {block_size}-weight blocks."
        )
    nbytes = None if block_bytes is None else math.prod(shape) // block_size * block_bytes
    return Record(name, type_id, format, shape, start, nbytes)


def _tensor_type(type_id: int) -> tuple[str, int, int | None]:
    """A type's name, and the weights and bytes in one of its blocks."""
    if type_id in DENSE_TYPES:
        return DENSE_TYPES[type_id].name, 1, DENSE_TYPES[type_id].itemsize
    if format := next((known for known in BLOCK_FORMATS.values() if known.type_id == type_id), None):
        return format.name, format.block_size, format.block_bytes
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # slow to import, and seldom needed

    if type_id in GGML_QUANT_SIZES:
        known = GGMLQuantizationType(type_id)
        return known.name.lower(), *GGML_QUANT_SIZES[known]
    return f"type {type_id}", 1, None


def _place(records: list[Record], header_end: int, alignment: int, file_size: int) -> list[Record]:
    data_start = header_end + -header_end % alignment
    records = [record._replace(start=data_start + record.start) for record in records]
    for name, _, _, _, start, nbytes in records:
        if start % alignment:
            raise ValueError(f"tensor {name!r:.100} starts at byte {start:,}, which is not a multiple of {alignment}.")
        if start + (nbytes or 0) > file_size:
            raise _truncated(f"tensor {name!r:.100}", start + (nbytes or 0), file_size)
    stored = sorted((record for record in records if record.nbytes != 0), key=lambda record: record.start)
    for record, following in itertools.pairwise(stored):
        if record.start + (record.nbytes or 0) > following.start:
            raise ValueError(f"tensors {record.name!r:.100} and {following.name!r:.100} overlap.")
    _refuse_gaps(stored, data_start, alignment, file_size)
    return records


def _refuse_gaps(stored: list[Record], data_start: int, alignment: int, file_size: int) -> None:
    """Only padding may lie between tensors. Anything more means that a shape, a type or an offset is damaged."""
    ends = {"the header": data_start}
    ends |= {f"tensor {r.name!r}": file_size if r.nbytes is None else r.start + r.nbytes for r in stored}
    for (what, end), next_start in zip(ends.items(), [*(record.start for record in stored), file_size]):
        if next_start - end >= alignment:
            raise ValueError(
                f"{what:.100} is followed by {next_start - end:,} bytes of no tensor. The file is damaged."
            )
