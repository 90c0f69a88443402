"""A mutant or a variant is one edit to the text of a right kernel, in NumPy, Triton or Metal, or of a format."""

import importlib
import pkgutil
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from lowbit.conformance.backends import Backend, load_backend
from lowbit.conformance.mutants import kernels
from lowbit.conformance.mutants.kernels import slips
from lowbit.conformance.mutants.patches import triton_backend
from lowbit.ops.definition import PACKAGES, Op


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which must occur once, with `new`.

    Attributes:
        wrong: Whether the suite should fail the result.
        formats: Those in which the edit has an effect, when it is not all.
        triton: The module of `triton_kernels` in which to edit a function.
        metal: The name of the op's launcher and of its shader, whose headers count as part of it.
        declaration: The format whose description, as JSON, is to be edited. Every backend then shares the fault.
    """

    op: str
    name: str
    wrong: bool
    old: str = ""
    new: str = ""
    formats: Sequence[str] = ()
    triton: str = ""
    metal: str = ""
    declaration: str = ""

    @property
    def language(self) -> str:
        return next((kind for kind in ("triton", "metal", "declaration") if getattr(self, kind)), "numpy")

    def load(self) -> Backend:
        """The edited kernel, always on the CPU. Nothing that is already imported changes."""
        if self.triton:
            return triton_backend(self.op, self.triton, self.apply)
        if self.declaration:
            return load_backend("ref")
        if self.metal:
            sources: Any = _fresh("lowbit.metal_kernels.sources")
            shader = self.apply(sources.shader_source(f"{self.metal}.metal"))
            original = sources.shader_source
            sources.shader_source = lambda file: shader if file == f"{self.metal}.metal" else original(file)
            launcher = _import_over(sources, ["lowbit.metal_kernels.launch", f"lowbit.metal_kernels.{self.metal}"])
            return Backend(self.name, launcher, "emulated", "cpu")
        module: Any = self._edited(_numpy_module(self.op))
        module.slips = slips
        return Backend(self.name, module, "cpu", None, "numpy")

    def apply(self, source: str) -> str:
        if self.old and (count := source.count(self.old)) != 1:
            raise ValueError(f"the edit {self.name!r} of {self.op} needs {self.old!r} once, but found {count}.")
        return source.replace(self.old, self.new)

    def _edited(self, name: str) -> ModuleType:
        return _fresh(name, self.apply(_path(name).read_text(encoding="utf-8")))


def catalogue() -> list[Edit]:
    return [
        Edit(op, name, file == "wrong", **fields)
        for file in ("wrong", "right")
        for op, edits in tomllib.loads(Path(__file__).with_name(f"{file}.toml").read_text(encoding="utf-8")).items()
        for name, fields in edits.items()
    ]


def _numpy_module(op: str) -> str:
    names = (f"{kernels.__name__}.{module.name}" for module in pkgutil.iter_modules(kernels.__path__))
    return next(name for name in names if f"def {op}(" in _path(name).read_text(encoding="utf-8"))


def _path(name: str) -> Path:
    return Path(str(importlib.import_module(name).__file__))


def _fresh(name: str, source: str | None = None) -> ModuleType:
    """A second copy of a module, from its own text or from `source`."""
    module = ModuleType(name)
    module.__file__ = file = str(_path(name))
    with mock.patch.object(Op, "implement", _implement_privately):
        exec(compile(source or Path(file).read_text(encoding="utf-8"), file, "exec"), vars(module))
    return module


def _implement_privately(op: Op[...], backend: str) -> Any:
    """As `Op.implement`, but the backend keeps its own function."""
    eager = importlib.import_module(f"{PACKAGES[backend]}.backend").BACKEND.eager
    return lambda implementation: op.public_function(eager(op, implementation), with_out=True)


def _import_over(module: ModuleType, importers: Sequence[str]) -> ModuleType:
    """Copy each of `importers` in turn, so that it imports the copies before it. Gives the last."""
    originals = {name: importlib.import_module(name) for name in (module.__name__, *importers)}
    try:
        for name in importers:
            sys.modules[module.__name__] = module
            module = _fresh(name)
    finally:
        sys.modules.update(originals)
    return module
