"""A mutant or a variant is one edit to the text of a right kernel, in NumPy, Triton or Metal, or of a format."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from lowbit.conformance.backends import Backend, load_backend
from lowbit.conformance.mutants.kernels import slips
from lowbit.conformance.mutants.patches import metal_backend, triton_backend


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which must occur once, with `new`.

    Attributes:
        wrong: Whether the suite should fail the result.
        formats: Those in which the edit has an effect, when it is not all.
        triton: The module of `triton_kernels` in which to edit a function.
        metal: The name of the shader to edit, whose headers count as part of it.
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
            return metal_backend(self.op, f"{self.metal}.metal", self.apply)
        path = _numpy_file(self.op)
        module = ModuleType(path.stem)
        vars(module)["slips"] = slips
        exec(compile(self.apply(path.read_text(encoding="utf-8")), path, "exec"), vars(module))
        return Backend(self.name, module, "cpu", None, "numpy")

    def apply(self, source: str) -> str:
        if self.old and (count := source.count(self.old)) != 1:
            raise ValueError(f"the edit {self.name!r} of {self.op} needs {self.old!r} once, but found {count}.")
        return source.replace(self.old, self.new)


def catalogue() -> list[Edit]:
    return [
        Edit(op, name, file == "wrong", **fields)
        for file in ("wrong", "right")
        for op, edits in tomllib.loads(Path(__file__).with_name(f"{file}.toml").read_text(encoding="utf-8")).items()
        for name, fields in edits.items()
    ]


def _numpy_file(op: str) -> Path:
    files = Path(__file__).with_name("kernels").glob("*.py")
    return next(path for path in files if f"def {op}(" in path.read_text(encoding="utf-8"))
