"""Writes GGUF files."""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.arrays import AnyArray, describe, dtype_name, is_array, to_numpy
from lowbit.formats import BLOCK_FORMATS
from lowbit.io.gguf_keys import demanded_type
from lowbit.io.gguf_types import ARRAY, DENSE_TYPES, MAGIC, MAX_RANK, NUMBER_TYPES, STRING, TEXT_ERRORS, alignment_of
from lowbit.io.replacing import replacing
from lowbit.tensor import QuantizedTensor

_VERSION = 3
_MAX_NAME_BYTES = 63
_DENSE_IDS = {dtype.name: type_id for type_id, dtype in DENSE_TYPES.items()}
_NUMBER_IDS = {dtype.name: type_id for type_id, dtype in NUMBER_TYPES.items()}


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, QuantizedTensor | AnyArray],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write one GGUF file. It replaces a file at `path` only once it is whole, so that file may be the source.

    Args:
        path: Where to write.
        tensors: Tensors in GGML formats, and dense NumPy, JAX or torch arrays.
        metadata: Strings, numbers, and lists or vectors of either. NumPy values keep their type, so what `load_gguf`
            gives is written as it was read. A Python float becomes float32 and an int uint32 (int32 in a list, and
            wider if it must be). A key that llama.cpp reads gets the type that it demands, if the value fits that.
            The keys that describe a split file are left out.
    """
    for argument, mapping in (("tensors", tensors), ("metadata", {} if metadata is None else metadata)):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"save_gguf: {argument} is {describe(mapping)}, but must map strings to values.")
        if wrong := [name for name in mapping if not isinstance(name, str)]:
            raise TypeError(f"save_gguf: {argument} has the key {wrong[0]!r}, but its keys must be strings.")
        if wrong := [name for name in mapping if not name or "\0" in name]:
            raise ValueError(f"save_gguf: {argument} has the key {wrong[0]!r}, but none may be empty or hold NUL.")
    metadata = {key: value for key, value in (metadata or {}).items() if not key.startswith("split.")}
    alignment = alignment_of(metadata)

    header = bytearray(MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += _string(key) + _value(key, value, demanded_type(key, metadata.get("general.architecture")))
    arrays, offset = [], 0
    for name, tensor in tensors.items():
        type_id, array = _storage(name, tensor)
        rank = len(tensor.shape)
        header += _string(name) + struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type_id, offset)
        arrays.append(array)
        offset += math.prod(array.shape) * array.dtype.itemsize
        offset += -offset % alignment

    with replacing(Path(path)) as file:
        for array in (np.frombuffer(header, np.uint8), *arrays):
            values = to_numpy(array)
            file.write(values.astype(values.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8).data)
            file.write(bytes(-file.tell() % alignment))


def _storage(name: str, tensor: QuantizedTensor | AnyArray) -> tuple[int, AnyArray]:
    """A tensor's type id, and the array that holds its bytes."""
    what = f"save_gguf: tensor {name!r}"
    if not isinstance(tensor, QuantizedTensor) and not is_array(tensor):
        raise TypeError(f"{what} is {describe(tensor)}, but must be a QuantizedTensor or an array.")
    if len(name.encode("utf-8", TEXT_ERRORS)) > _MAX_NAME_BYTES:
        raise ValueError(f"{what} has a name longer than the {_MAX_NAME_BYTES} bytes that GGUF allows.")
    if len(tensor.shape) > MAX_RANK:
        raise ValueError(f"{what} has shape {list(tensor.shape)}, but GGUF allows {MAX_RANK} dimensions.")
    if isinstance(tensor, QuantizedTensor):
        if (type_id := tensor.declaration.type_id) is None:
            raise ValueError(f"{what} is {tensor.format}, but GGUF holds only {', '.join(BLOCK_FORMATS)}.")
        return type_id, tensor.arrays["data"]
    if dtype_name(tensor.dtype) not in _DENSE_IDS:
        raise TypeError(f"{what} is {describe(tensor)}, but GGUF holds only {', '.join(_DENSE_IDS)}.")
    return _DENSE_IDS[dtype_name(tensor.dtype)], tensor


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", TEXT_ERRORS)
    return struct.pack("<Q", len(encoded)) + encoded


def _value(key: str, value: Any, demanded: str | None) -> bytes:
    if demanded in (None, "str"):
        if isinstance(value, str):
            return struct.pack("<I", STRING) + _string(value)
        if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = _numbers(value) if demanded is None else _converted(key, value, demanded)
    if numbers.ndim > 1 or numbers.dtype.name not in _NUMBER_IDS:
        raise TypeError(
            f"save_gguf: metadata key {key!r} is {value!r:.60}, but must be a string, a number of a GGUF type, "
            "or a flat list of one of those."
        )
    type_id = _NUMBER_IDS[numbers.dtype.name]
    prefix = struct.pack("<IIQ", ARRAY, type_id, len(numbers)) if numbers.ndim else struct.pack("<I", type_id)
    return prefix + numbers.astype(NUMBER_TYPES[type_id]).tobytes()


def _converted(key: str, value: Any, demanded: str) -> np.ndarray:
    numbers = _numbers(value)
    if demanded != "str" and numbers.dtype.kind in "biuf":
        if numbers.ndim and demanded == "uint32" and numbers.dtype.name in ("int32", "bool"):
            return numbers  # a list with an item for each layer may also have these types
        with np.errstate(all="ignore"):
            converted = numbers.astype(demanded)
        exact = np.isinf if demanded == "float32" else np.asarray  # a float may be rounded, but must not overflow
        if np.array_equal(exact(converted), exact(numbers)):
            return converted
    raise ValueError(f"save_gguf: metadata key {key!r} is {value!r:.60}, but llama.cpp reads it as {demanded}.")


def _numbers(value: Any) -> np.ndarray:
    """Python numbers get the type that llama.cpp expects of most keys, if they fit it."""
    if is_array(value):
        return to_numpy(value)
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float | np.generic) for item in items):
        return np.empty((), object)
    numbers = np.array(value)
    if any(isinstance(item, np.generic) for item in items):
        return numbers
    if numbers.dtype.kind == "f":
        with np.errstate(over="ignore"):
            single = numbers.astype(np.float32)
        return single if np.array_equal(np.isinf(single), np.isinf(numbers)) else numbers
    if numbers.dtype.kind == "i":
        for dtype in (np.int32,) if numbers.ndim else (np.uint32, np.int32):
            if np.array_equal(numbers.astype(dtype), numbers):
                return numbers.astype(dtype)
    return numbers
