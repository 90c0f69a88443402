"""Opens GGUF files, whole or split, as views of mapped memory."""

import functools
import mmap
import os
import re
import stat
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.formats import BLOCK_FORMATS
from lowbit.io.gguf_header import Record, parse_header
from lowbit.io.gguf_types import DENSE_TYPES
from lowbit.io.weights import Entry, Weights
from lowbit.tensor import QuantizedTensor

_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


def load_gguf(path: str | os.PathLike[str]) -> Weights:
    """Map a GGUF file's tensor names to `QuantizedTensor`s and read-only NumPy arrays. Only the header is read.

    Any part of a split file opens all of it. A tensor in a format that lowbit lacks fails when it is looked up.

    Raises:
        OSError: A file cannot be opened.
        ValueError: A file is not GGUF, or is damaged.
    """
    opened = _load_file(Path(path))
    return opened if _split_number(opened, "split.count") <= 1 else _load_parts(opened)


def _load_file(path: Path) -> Weights:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise ValueError(f"{path}: this is {kind}, not a GGUF file.")
    if not status.st_size:
        raise ValueError(f"{path}: the file is empty.")
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        metadata, records = parse_header(memory)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Weights(path, {record.name: _entry(memory, record) for record in records}, metadata)


def _entry(memory: mmap.mmap, record: Record) -> Entry:
    supported = record.type_id in DENSE_TYPES or record.format in BLOCK_FORMATS
    load = functools.partial(_view, memory, record) if supported else None
    return Entry(record.format, record.shape, record.nbytes, load)


def _view(memory: mmap.mmap, record: Record) -> QuantizedTensor | np.ndarray:
    data = np.frombuffer(memory, np.uint8)[record.start :][: record.nbytes]
    if record.type_id in DENSE_TYPES:
        return data.view(DENSE_TYPES[record.type_id]).reshape(record.shape)
    return QuantizedTensor.from_ggml(data, record.format, record.shape)


def _load_parts(opened: Weights) -> Weights:
    count, name = _split_number(opened, "split.count"), _PART_NAME.fullmatch(opened.path.name)
    if name is None:
        raise ValueError(
            f"{opened.path}: this is one of {count} parts, but the others cannot be found "
            f"unless all are named like NAME-00001-of-{count:05}.gguf."
        )
    entries: dict[str, Entry] = {}
    metadata: dict[str, Any] = {}
    for index in range(count):
        path = opened.path.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}")
        if not path.exists():
            raise FileNotFoundError(f"{path}: part {index + 1} of {count} is missing.")
        part = opened if path == opened.path else _load_file(path)
        if (_split_number(part, "split.no"), _split_number(part, "split.count")) != (index, count):
            raise ValueError(f"{path}: its header does not say that it is part {index + 1} of {count}.")
        if repeated := entries.keys() & part.keys():
            raise ValueError(f"{path}: tensor {min(repeated)!r} is also in an earlier part.")
        entries |= part.entries
        metadata = metadata or dict(part.metadata)
    if len(entries) != (expected := _split_number(opened, "split.tensors.count")):
        raise ValueError(f"{opened.path}: its {count} parts hold {len(entries)} tensors, but should hold {expected}.")
    return Weights(opened.path, entries, metadata)


def _split_number(part: Weights, key: str) -> int:
    number = part.metadata.get(key, 0)
    if not isinstance(number, int | np.integer):
        raise ValueError(f"{part.path}: {key} is {number!r:.40}, but must be an integer.")
    return int(number)
