"""Rejects what Apple's compiler rejects and clang, in the dialect that we use, would accept."""

import re

from lowbit.metal_kernels.emulator.syntax import KERNEL_WORD, THREADGROUP_VARIABLES, error_at, statements

LANGUAGES = ("3.1", "3.2", "4.0")

# Each feature's pattern, and the versions that lack it. Derived classes are in no version's specification, but MLX's
# headers have them.
_ABSENT = {
    "goto": (r"\bgoto\b", LANGUAGES),
    "virtual functions": (r"\bvirtual\b", LANGUAGES),
    "variables named vertex or fragment": (r"\b(?:vertex|fragment)\s*[,;=)\[]", LANGUAGES),
    "long long": (r"\blong\s+long\b", LANGUAGES),
    "derived classes": (r"(?<!enum )\b(?:struct|class)\s+\w+\s*(?:<[^;{}]*>\s*)?:(?!:)", ("3.1", "3.2")),
    "lambdas": (r"(?:[=(,]|\breturn)\s*\[[\w\s&=,]*\]\s*[({]", ("3.1",)),
}
_BUILT_IN_TYPES = (r"(?:packed_)?(?:void|bool|u?char|u?short|u?int|u?long|half|b?float)[234]?", r"u?int\d+_t")
_VARIABLE = re.compile(
    r"(?!(?:using|typedef|template|struct|class|enum|union|namespace)\b)[\w:<>,\s*]+[\s*]\w+\s*(?:[=\[]|$)"
)


def enforce_rules(source: str, language: str) -> None:
    """Raises SyntaxError for the first rule that preprocessed `source` breaks."""
    code = re.sub(r'"(?:\\.|[^"\\\n])*"', lambda string: " " * len(string[0]), source)
    for feature, (pattern, languages) in _ABSENT.items():
        if language in languages and (found := re.search(pattern, code)):
            raise error_at(source, found.start(), f"Metal {language} has no {feature}")

    declared = re.findall(r"\b(?:struct|typename|class)\s+(\w+)\s*[{,>=]", code)
    types = "|".join([*_BUILT_IN_TYPES, *declared])
    if bare := re.search(rf"[;{{}}(,]\s*((?:const\s+)?(?:{types})(?:\s+const)?\s*[*&]\s*\w*)\s*[=,;)\[]", code):
        raise error_at(source, bare.start(1), f"a pointer or reference needs an address space: {bare[1]}")

    for text, _, start, _, enclosing in statements(source):
        if not enclosing and _VARIABLE.match(text) and not re.search(r"\b(constant|operator)\b", text):
            raise error_at(source, start, "a variable at program scope must be in the constant address space")
        if THREADGROUP_VARIABLES.match(f"{text};") and not (enclosing and KERNEL_WORD.search(enclosing[0])):
            raise error_at(source, start, "a threadgroup variable must be declared in a kernel")
