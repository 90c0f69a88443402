"""Opens the 4-bit safetensors checkpoints that transformers saves."""

import functools
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lowbit.io.weights import Entry, Weights
from lowbit.printing import one_line
from lowbit.tensor import QuantizedTensor

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_STATE = ".quant_state.bitsandbytes__"
_PART_SUFFIXES = {
    "data": "",
    "absmax": ".absmax",
    "code": ".quant_map",
    "nested_absmax": ".nested_absmax",
    "nested_code": ".nested_quant_map",
}
_DTYPES = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind, sizes in (("float", (16, 32, 64)), ("int", (8, 16, 32, 64)), ("uint", (8, 16, 32, 64)))
    for bits in sizes
}


def load_bitsandbytes(path: str | os.PathLike[str]) -> Weights:
    """Map a checkpoint's weight names to `QuantizedTensor`s and NumPy arrays, each read when it is looked up.

    `path` is the checkpoint's folder, its index, or a safetensors file. A shard opens all that its index lists.
    `.metadata` holds the folder's `config.json`, if it has one.

    Raises:
        OSError: A file cannot be opened.
        ValueError: A file is damaged, or the checkpoint is of another kind, such as `load_in_8bit`.
    """
    path = Path(path)
    stored = _stored_tensors(path)
    config_path = (path if path.is_dir() else path.parent) / "config.json"
    config = _json_object(config_path.read_bytes(), str(config_path)) if config_path.is_file() else {}
    _refuse_other_kinds(path, stored, config)

    entries = dict(stored)
    for key in filter(lambda key: _STATE in key, stored):
        name = key.partition(_STATE)[0]
        entries[name] = _quantized_entry(Weights(path, stored, {}), name, key)
        for part in (key, *(name + suffix for suffix in _PART_SUFFIXES.values() if suffix)):
            entries.pop(part, None)
    for key in entries:
        if key.endswith(".quant_map"):
            raise ValueError(f"{path}: tensor {key.removesuffix('.quant_map')!r} is packed, but has no quant_state.")
    return Weights(path, entries, config)


def _stored_tensors(path: Path) -> dict[str, Entry]:
    if path.is_dir():
        # transformers, too, prefers the single file.
        for name in (_SINGLE_FILE, _INDEX):
            if (path / name).exists():
                return _stored_tensors(path / name)
        raise FileNotFoundError(f"{path}: this folder has neither {_SINGLE_FILE} nor {_INDEX}.")
    if path.suffix == ".json":
        return _open_shards(path)
    entries = _open_file(path)
    index = path.with_name(_INDEX)
    return _open_shards(index) if index.is_file() and path.name in _weight_map(index).values() else entries


def _weight_map(index: Path) -> dict[str, str]:
    names = _json_object(index.read_bytes(), str(index)).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(file, str) for file in names.values()):
        raise ValueError(f"{index}: this is not a safetensors index: it has no weight_map from tensors to file names.")
    if odd := [file for file in names.values() if not file.isprintable()]:
        raise ValueError(f"{index}: the file name {odd[0]!r:.100} has a control character.")
    return names


def _open_shards(index: Path) -> dict[str, Entry]:
    names = _weight_map(index)
    shards = {file: _open_file(index.parent / file) for file in sorted(set(names.values()))}
    for name, file in names.items():
        if name not in shards[file]:
            raise ValueError(f"{index}: tensor {name!r} should be in {file!r}, but is not.")
    return {name: shards[file][name] for name, file in names.items()}


def _open_file(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    path.open("rb").close()  # safetensors reports a file that may not be read as missing
    try:
        file = safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{path}: not a safetensors file, or a truncated one ({one_line(error)}).") from None
    entries, names = {}, file.keys()
    for name in names:
        header = file.get_slice(name)
        kind, shape = header.get_dtype(), tuple(header.get_shape())
        if kind in _DTYPES:
            nbytes = math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize
            entries[name] = Entry(_DTYPES[kind], shape, nbytes, functools.partial(file.get_tensor, name))
        else:
            entries[name] = Entry(kind.lower(), shape, None, None)
    return entries


def _json_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what}: not valid JSON ({error}).") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what}: the JSON is a {type(value).__name__}, but must be an object.")
    return value


def _refuse_other_kinds(path: Path, stored: dict[str, Entry], config: dict[str, Any]) -> None:
    if any(key.endswith(".SCB") for key in stored):
        raise ValueError(
            f"{path}: this is an LLM.int8 (load_in_8bit) checkpoint, whose row-wise format is not lowbit's blockwise "
            "int8. Only load_in_4bit checkpoints can be read."
        )
    settings = config.get("quantization_config")
    if isinstance(settings, dict) and (method := settings.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise ValueError(f"{path}: config.json says that this checkpoint is {method!r}, not bitsandbytes.")


def _quantized_entry(stored: Weights, name: str, state_key: str) -> Entry:
    what = f"{stored.path}: tensor {name!r}"
    state = _json_object(np.asarray(stored[state_key]).tobytes(), f"{what}, in its quant_state")
    format, shape = state.get("quant_type"), state.get("shape")
    if format not in ("nf4", "fp4"):
        raise ValueError(f"{what} has quant_type {format!r}, but it must be 'nf4' or 'fp4'.")
    if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"{what} has shape {shape!r}, but it must be a list of sizes.")
    nested = "nested_offset" in state
    keys = {part: name + suffix for part, suffix in _PART_SUFFIXES.items() if nested or "nested" not in part}
    if missing := [key for key in keys.values() if key not in stored]:
        raise ValueError(f"{what} needs {missing[0]!r}, which is missing.")

    def load() -> QuantizedTensor:
        parts: dict[str, Any] = {part: stored[key] for part, key in keys.items()}
        # With `quant_storage` the bytes carry a float dtype, and a cast would change them.
        parts["data"] = parts["data"].reshape(-1).view(np.uint8)
        try:
            if nested:
                parts["offset"] = np.array(float(state["nested_offset"]), np.float32)
                parts["nested_block_size"] = state.get("nested_blocksize")
            return QuantizedTensor.from_codes(format=format, shape=shape, block_size=state.get("blocksize", 0), **parts)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{what} does not match its quant_state: {error}") from None

    offset_bytes = 4 if nested else 0
    return Entry(
        format, tuple(shape), sum(stored.entries[key].nbytes or 0 for key in keys.values()) + offset_bytes, load
    )
