"""The text that a compiler gets: a shader file, its headers, and the instantiations that are wanted."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

SHADERS = Path(__file__).with_name("shaders")
DEFINITIONS: dict[str, str] = {}  # the source of each template argument that Python writes


@functools.cache
def shader_source(file: str) -> str:
    """A file under shaders/ with its own headers pasted in, since torch takes one string and no include path."""
    pasted: set[str] = set()

    def paste(name: str) -> str:
        if name in pasted:
            return ""
        pasted.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((SHADERS / name).read_text().splitlines(), 1):
            if header := re.fullmatch(r'#include "(.+)"', line):
                lines += [paste(header[1]), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines)

    return paste(file) + "\n"


@functools.cache
def shader_constant(file: str, name: str) -> int:
    """The value of a `constant constexpr int`, so that a launcher's grid cannot drift from its shader."""
    found = re.search(rf"constant constexpr int {name} = (\d+);", shader_source(file))
    assert found, f"{file} does not set {name} to a number"
    return int(found[1])


def host_name(function: str, arguments: tuple[str, ...]) -> str:
    return "_".join(re.findall(r"\w+", " ".join([function, *arguments])))


def with_instances(file: str, instances: Iterable[tuple[str, tuple[str, ...]]]) -> str:
    """A shader file, followed by the given functions with their template arguments."""
    instances = list(instances)
    used = dict.fromkeys(argument for _, arguments in instances for argument in arguments)
    definitions = "".join(DEFINITIONS.get(argument, "") for argument in used)
    return shader_source(file) + definitions + "".join(_instantiation(*instance) for instance in instances)


def _instantiation(function: str, arguments: tuple[str, ...]) -> str:
    """The line that makes a kernel of a template. A plain kernel needs none."""
    if not arguments:
        return ""
    instance = f"{function}<{', '.join(arguments)}>"
    return f'template [[host_name("{host_name(function, arguments)}")]] [[kernel]] decltype({instance}) {instance};\n'
