"""A case in a file: a NumPy .npz archive of a JSON header and each array's bytes. It holds no pickle."""

import io
import json
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowbit.arrays import FLOATS
from lowbit.conformance.case import Case, Tiling, leaves
from lowbit.conformance.ops import OPS
from lowbit.formats import FORMATS, BlockFormat, register_format
from lowbit.formats.builtin import BUILT_IN
from lowbit.formats.description import describe_format
from lowbit.formats.registry import register_described
from lowbit.io.replacing import replacing
from lowbit.ops.checks import INTEGERS
from lowbit.printing import one_line
from lowbit.tensor import QuantizedTensor

KIND, VERSION = "lowbit replay", 2  # version 1 lacks `formats`
MAX_BYTES = 2**30


class Saved(NamedTuple):
    case: Case
    backend: str
    seed: int


def save_failure(folder: Path, case: Case, backend: str, seed: int) -> Path:
    """The file's name holds the case's digest, so no other failure is overwritten."""
    stem = "-".join(filter(None, [case.op, case.format, Path(backend).stem[:40], case.digest()[:8]]))
    path = folder / f"{re.sub(r'[^A-Za-z0-9_-]', '_', stem)}.npz"
    folder.mkdir(parents=True, exist_ok=True)
    save(path, Saved(case, backend, seed))
    return path


def save(path: Path, saved: Saved) -> None:
    members: dict[str, Any] = {}
    arguments = {name: _encode(value, members) for name, value in saved.case.arguments.items()}
    case = vars(saved.case) | {"arguments": arguments}
    header = {"kind": KIND, "version": VERSION, "backend": saved.backend, "seed": saved.seed, "case": case}
    header["formats"] = [_describe(FORMATS[name]) for name in sorted(_formats_in(saved.case) - BUILT_IN)]
    with replacing(path) as file:
        np.savez_compressed(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **members)


def load(path: Path) -> Saved:
    """Raises OSError when the file cannot be read, and ValueError with the cause when it is not a valid case."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive)
        except KeyError as error:
            raise ValueError(f"{path} is not a valid replay file: it lacks {error}.") from None
        except Exception as error:  # zipfile, its codecs and NumPy's header parser each raise their own kinds
            raise ValueError(f"{path} is not a valid replay file: {one_line(error)}") from None


def _read(archive: zipfile.ZipFile) -> Saved:
    if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
        raise ValueError(f"it unpacks to {size} bytes, but the limit is {MAX_BYTES}.")
    members = {name.removesuffix(".npy"): _bytes_of(archive, name) for name in archive.namelist()}
    header = json.loads(members["header"].tobytes())
    if header["kind"] != KIND:
        raise ValueError(f"its kind is {header['kind']!r}, but must be {KIND!r}.")
    if header["version"] not in range(1, VERSION + 1):
        raise ValueError(f"its version is {header['version']!r}, but this lowbit reads up to {VERSION}.")
    fields = header["case"]
    if fields["op"] not in OPS:
        raise ValueError(f"its op is {fields['op']!r}, but must be one of {', '.join(OPS)}. Is a --plugin missing?")
    for described in header.get("formats", ()):
        _register(described)
    arguments = {name: _decode(value, members) for name, value in fields["arguments"].items()}
    tiling = fields["tiling"] and Tiling(tuple(fields["tiling"][0]), *map(int, fields["tiling"][1:]))
    case = Case(**fields | {"arguments": arguments, "tiling": tiling})
    case.validate(OPS[case.op])
    return Saved(case, str(header["backend"]), int(header["seed"]))


def _formats_in(case: Case) -> set[str]:
    packed = {leaf.format for leaf in leaves(case.arguments) if isinstance(leaf, QuantizedTensor)}
    return {case.format, *packed} & FORMATS.keys()


def _describe(format: BlockFormat) -> dict[str, Any]:
    """An oracle is code, and so may a rule be. Only a plugin can bring those."""
    return {"declaration": describe_format(format)} | ({} if callable(format.rule) else {"rule": format.rule})


def _register(described: dict[str, Any]) -> None:
    known = set(FORMATS)
    format = register_described(described["declaration"])
    if format.name not in known and "rule" in described:
        register_format(replace(format, rule=described["rule"]))


def _bytes_of(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Not `np.load`, which allocates whatever size a damaged member claims."""
    with io.BytesIO(archive.read(name)) as member:  # read whole, so that the CRC is checked before any parsing
        np.lib.format.read_magic(member)
        if np.lib.format.read_array_header_1_0(member)[2] != np.uint8:
            raise ValueError(f"{name} does not hold plain bytes.")
        return np.frombuffer(member.read(), np.uint8)


def _encode(value: Any, members: dict[str, Any]) -> Any:
    if isinstance(value, QuantizedTensor):
        arrays = {name: _encode(array, members) for name, array in value.arrays.items()}
        return {"weights": vars(value) | {"arrays": arrays}}
    if isinstance(value, np.ndarray):
        name = f"array{len(members)}"
        members[name] = np.frombuffer(value.tobytes(), np.uint8)
        return {"array": name, "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encode(item, members) for item in value]}
    return value


def _decode(value: Any, members: dict[str, np.ndarray]) -> Any:
    match value:
        case {"weights": w}:
            arrays = {name: _decode(array, members) for name, array in w["arrays"].items()}
            return QuantizedTensor.from_arrays(**w | {"arrays": arrays})
        case {"array": name, "dtype": dtype, "shape": shape}:
            if len(members[name]) != math.prod(shape) * _dtype(dtype).itemsize:
                raise ValueError(f"{name} has {len(members[name])} bytes, which is not a {dtype}{shape}.")
            return members[name].copy().view(_dtype(dtype)).reshape(shape)
        case {"dtype": dtype}:
            return _dtype(dtype)
        case {"list": items}:
            return [_decode(item, members) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, members) for item in items)
        case str() if not value.isprintable():
            raise ValueError(f"the argument {value!r:.100} has a control character.")
    return value


def _dtype(name: str) -> np.dtype:
    if name not in (*FLOATS, *INTEGERS):
        raise ValueError(f"a dtype is {name!r}, but must be one of {', '.join((*FLOATS, *INTEGERS))}.")
    return np.dtype(name)
