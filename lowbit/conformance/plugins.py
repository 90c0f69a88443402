"""Imports a user's files, and gives a worker the ops and formats that they added to its parent."""

import importlib
import importlib.util
import os
import pickle
import sys
import traceback
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import cloudpickle

import lowbit
from lowbit.conformance.ops import OPS
from lowbit.formats import FORMATS, register_format
from lowbit.formats.builtin import BUILT_IN

_FILE_PREFIX = "lowbit_file_"


def import_source(name: str) -> ModuleType | None:
    """A .py file or a module by its name, or None if there is none. Raises ValueError if its own code fails."""
    path, is_file = Path(name).absolute(), name.endswith(".py")
    if not (path.is_file() if is_file else all(part.isidentifier() for part in name.split("."))):
        return None
    # As for a script, its neighbours can be imported. They come last, so that none hides an installed package.
    sys.path.append(str(path.parent))
    try:
        return _import_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{name}.".startswith(f"{error.name}."):
            return None
        raise ValueError(f"{name} failed to import: {describe_error(error)}") from error


def import_plugins(names: Sequence[str]) -> None:
    for name in names:
        if import_source(name) is None:
            raise ValueError(f"there is no plugin {name!r}. A plugin is a path to a .py file, or a module's name.")


def _import_file(path: Path) -> ModuleType:
    """Once, even if it is both a plugin and a backend."""
    name = f"{_FILE_PREFIX}{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def describe_error(error: BaseException) -> str:
    """The exception, and the last line on its way that is not in lowbit or an installed package."""
    text = "".join(traceback.format_exception_only(error)).strip()
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    if not frames or isinstance(error, SyntaxError):
        return text
    frame = next((frame for frame in reversed(frames) if not _is_library(frame.filename)), frames[-1])
    return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"


def _is_library(file: str) -> bool:
    package = Path(lowbit.__file__).parent
    folders = (Path(sys.prefix), Path(os.__file__).parent, package, *package.iterdir())  # some of these are links
    return any(Path(file).resolve().is_relative_to(folder.resolve()) for folder in folders)


class Additions:
    """What this process has added to lowbit, in a form that can be sent to a worker.

    Ops go by the modules that define them. Formats go by value, so one from a notebook keeps its rule and its oracle.
    """

    def __init__(self, plugins: Sequence[str]) -> None:
        self.sources = list(dict.fromkeys([*plugins, *_sources_of_ops()]))
        self.formats: dict[str, bytes] = {}
        self.failures: dict[str, str] = {}
        for name in (name for name in FORMATS if name not in BUILT_IN):
            try:
                self.formats[name] = cloudpickle.dumps(FORMATS[name])
            except Exception as error:  # an oracle may hold anything, and the run may not need this format
                self.failures[name] = describe_error(error)

    def install(self) -> None:
        for source in self.sources:
            import_source(source)
        for name, pickled in self.formats.items():
            try:
                register_format(pickle.loads(pickled))
            except Exception as error:
                self.failures[name] = describe_error(error)

    def require(self, format: str) -> None:
        if format in self.failures and format not in FORMATS:
            raise ValueError(
                f"the format {format} could not be sent to a worker process: {self.failures[format]}. "
                "Pass the backend's module in place of its name, to check it in this process."
            )


def _sources_of_ops() -> list[str]:
    """A script's own module is left out, since multiprocessing imports that again. A notebook has none to import."""
    functions = [
        function
        for op in OPS.values()
        for function in (op.definition.definition, op.cases, *op.definition.implementations.values())
    ]
    names = dict.fromkeys(getattr(function, "__module__", "") for function in functions)
    return [
        str(sys.modules[name].__file__) if name.startswith(_FILE_PREFIX) else name
        for name in names
        if name in sys.modules and name.partition(".")[0] not in ("lowbit", "__main__")
    ]
