"""Just enough parsing of preprocessed Metal to find declarations. clang does the rest."""

import re
from collections.abc import Iterator
from typing import NamedTuple

KERNEL_WORD = re.compile(r"\bkernel\b")
_ATTRIBUTE_LIST = re.compile(r"\[\[(.*?)\]\]", re.S)
_LINE_MARKER = re.compile(r'(?m)^# (\d+) "(.*?)".*\n')

_TYPE = r"[\w:\s]+?(?:<[^;(){}]*>\s*|\s)"
_DECLARATOR = r"\w+\s*(?:\[[^\]]*\]\s*)*"
THREADGROUP_VARIABLES = re.compile(rf"\bthreadgroup\s+({_TYPE})({_DECLARATOR}(?:,\s*{_DECLARATOR})*);")


class Statement(NamedTuple):
    """The text up to a `;` or a brace, without directives."""

    text: str
    terminator: str
    start: int
    end: int
    enclosing: tuple[str, ...]  # the text before each brace that is still open, namespaces left out


def statements(source: str) -> Iterator[Statement]:
    # Blanking keeps every offset valid in the source.
    code = re.sub(r"(?m)^[ \t]*#.*", lambda directive: " " * len(directive[0]), source)
    scopes: list[tuple[str, ...]] = [()]
    for match in re.finditer(r'\s*((?:[^;{}"]++|"(?:\\.|[^"\\])*")*+)([;{}])', code):
        yield Statement(match[1], match[2], match.start(1), match.end(1), scopes[-1])
        if match[2] == "{":
            scopes.append(scopes[-1] if re.search(r"\bnamespace\b", match[1]) else (*scopes[-1], match[1]))
        elif match[2] == "}" and len(scopes) > 1:
            scopes.pop()


def split_at_commas(text: str) -> list[str]:
    """Splits at the commas that lie outside all brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def attributes(text: str) -> dict[str, str]:
    """`{"buffer": "0", "kernel": ""}` for `[[buffer(0), kernel]]`."""
    items = (item for group in _ATTRIBUTE_LIST.findall(text) for item in split_at_commas(group))
    return {name.strip(): rest.removesuffix(")").strip() for name, _, rest in (item.partition("(") for item in items)}


def without_attributes(text: str) -> str:
    return _ATTRIBUTE_LIST.sub(lambda match: "\n" * match[0].count("\n"), text)


def error_at(source: str, offset: int, message: str) -> SyntaxError:
    """An error in the form of clang's."""
    *_, marker = _LINE_MARKER.finditer(source, 0, offset)
    line = int(marker[1]) + source.count("\n", marker.end(), offset)
    return SyntaxError(f"{marker[2]}:{line}: error: {message}")
