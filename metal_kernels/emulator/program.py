"""A shader's source with the options that it is compiled under."""

import ctypes
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowbit.metal_kernels.emulator import toolchain
from lowbit.metal_kernels.emulator.rules import LANGUAGES, enforce_rules
from lowbit.metal_kernels.emulator.signature import Signature
from lowbit.metal_kernels.emulator.translate import translate


@dataclass(frozen=True)
class Program:
    """The arguments of `compile_shader`, which describes them."""

    source: str
    language: str
    include: Sequence[Path]
    constants: Mapping[str, float]
    strict: bool
    time_limit: float

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise TypeError(f"compile_shader: source is a {type(self.source).__name__}, but must be the shader's text.")
        if not 0 < self.time_limit < 1e9:
            raise ValueError(
                f"compile_shader: time_limit is {self.time_limit}, but must be a positive number of seconds."
            )
        if self.language not in LANGUAGES:
            raise ValueError(f"compile_shader: language is {self.language!r}, but must be one of {LANGUAGES}.")
        for folder in self.include:
            if not folder.is_dir():
                raise NotADirectoryError(f"compile_shader: include has {folder}, which is not a folder.")
        for name, value in self.constants.items():
            if type(value) not in (bool, int, float) or not math.isfinite(value):
                raise TypeError(f"compile_shader: constant {name} is {value!r}, but must be a bool or a finite number.")
        if not self.source.isascii():
            raise SyntaxError("The source must be ASCII, comments included: torch hands it to Metal as such.")

    @functools.cached_property
    def _preprocessed(self) -> str:
        text = toolchain.preprocess(self.source, self.language, self.include)
        enforce_rules(text, self.language)
        return text

    def load(self, kernels: Collection[str] | None) -> tuple[ctypes.PyDLL, dict[str, Signature]]:
        """The kernels as code for this machine, and their signatures."""
        translation, signatures = translate(self._preprocessed, self.constants, kernels)
        try:  # PyDLL keeps the GIL, as the runtime's state is global
            return ctypes.PyDLL(str(toolchain.build(translation, self.language, self.strict))), signatures
        except OSError as error:
            if "undefined symbol" not in str(error):
                raise
            raise SyntaxError(f"A function is declared but never defined: {str(error).rpartition(' ')[2]}") from None

    def ptx(self, kernel: str, fast_math: bool) -> Path:
        return toolchain.build_ptx(translate(self._preprocessed, self.constants, [kernel])[0], fast_math)
