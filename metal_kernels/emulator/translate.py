"""Turns preprocessed Metal into C++ for OpenCL, line for line, and appends an entry point for each kernel."""

import re

from lowbit.metal_kernels.emulator import syntax
from lowbit.metal_kernels.emulator.signature import Signature, read_signature

ENTRY_PREFIX = "mtl_kernel_"

_OPENCL_KEYWORDS = re.compile(r"\b(global|local|generic|pipe|read_only|write_only|read_write)\b")
_NUMBER = r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)"
_BFLOAT_LITERAL = re.compile(rf"{_NUMBER}bf\b", re.I)
_PLAIN_LITERAL = re.compile(rf"{_NUMBER}(?![\w.])", re.I)
_ARRAY_PARAMETER = re.compile(r"(?<=[(,])(\s*)((?:const\s+)?\w+\s+\w+\s*\[\w*\]\s*)(?=[,)])")
_LVALUE = r"\s*[A-Za-z_]\w*(?:\.\w+|->\w+|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*\s*"
_CONDITIONAL = re.compile(rf"\?((?:[^?:;]|::)*+):({_LVALUE}(?=[;,)]))?")
_KERNEL_HEAD = re.compile(
    r"\s*(?P<template>template\s*(?P<generic><.*?>)?)?\s*(?:void|decltype\s*\(.*\)|\w+)\s+"
    r"(?P<function>(?P<name>\w+)\s*(?P<arguments><[^()]*>)?)\s*(?P<parameters>\(.*\))?\s*",
    re.S,
)


def translate(source: str) -> tuple[str, dict[str, Signature]]:
    """Returns the translation, and the signature of each kernel by the name that the host calls it."""
    source, kernels = _plain_functions_for_kernels(source)
    source = _OPENCL_KEYWORDS.sub(r"\1_", source)
    source = _BFLOAT_LITERAL.sub(r"bfloat(\1f)", source)
    source = _PLAIN_LITERAL.sub(r"\1f", source)  # inside a template, clang would compute with it in double
    source = _ARRAY_PARAMETER.sub(_in_thread_space, source)
    source = _CONDITIONAL.sub(_copy_operands, source)
    source = syntax.THREADGROUP_VARIABLES.sub(_references_into_arena, source)
    source = source.replace("#pragma METAL fp contract", "#pragma clang fp contract")
    return source, kernels


def _plain_functions_for_kernels(source: str) -> tuple[str, dict[str, Signature]]:
    """OpenCL's own `kernel` cannot be a template, so a kernel becomes a function that an entry point calls."""
    declared: dict[str, Signature] = {}
    kernels: dict[str, Signature] = {}
    pieces, entries, copied = [], [], 0
    for text, terminator, start, end, enclosing in syntax.statements(source):
        if enclosing or not syntax.KERNEL_WORD.search(text):
            continue
        head = _KERNEL_HEAD.fullmatch(_plain(text))
        instance = bool(head and head["template"] and not head["generic"])
        if head is None or (head["name"] not in declared if instance else not head["parameters"]):
            raise syntax.error_at(source, start, "the emulator cannot read this kernel declaration")
        name = head["name"]
        if not instance:
            declared[name] = read_signature(name, re.split(rf"\b{name}\s*\(", text, maxsplit=1)[1].rstrip()[:-1])
        if instance or (terminator == "{" and not head["generic"]):
            host_name = "".join(re.findall(r'"(.*?)"', syntax.attributes(text).get("host_name", ""))) or name
            kernels[host_name] = declared[name]
            parameters = head["parameters"] if instance else None
            entries.append(_entry_point(host_name, head["function"], parameters, declared[name]))
        pieces += [source[copied:start], _plain(source[start:end])]
        copied = end
    return "\n".join(["".join(pieces) + source[copied:], *entries]), kernels


def _plain(declaration: str) -> str:
    return syntax.KERNEL_WORD.sub("", syntax.without_attributes(declaration))


def _entry_point(host_name: str, function: str, parameters: str | None, signature: Signature) -> str:
    # An instantiation may leave template arguments to be deduced from its parameters.
    pointer = f"static_cast<void (*){parameters}>(&{function})" if parameters else f"&{function}"
    return (
        f'extern "C" __attribute__((visibility("default"))) void {ENTRY_PREFIX}{host_name}() '
        f"{{ mtl::enter<{', '.join(map(str, signature.slots))}>({pointer}); }}"
    )


def _in_thread_space(parameter: re.Match[str]) -> str:
    """An array parameter needs no address space. Without one, clang would deduce it as part of the element's type."""
    is_expression = parameter[2].startswith("sizeof")
    return parameter[0] if is_expression else f"{parameter[1]}thread {parameter[2]}"


def _copy_operands(conditional: re.Match[str]) -> str:
    """Copies the variables in `c ? p[i] : T(0)`, since class objects in different spaces have no common type."""
    operands = (f" mtl::copy({text})" if re.fullmatch(_LVALUE, text) else text for text in conditional.groups(""))
    return "?{}:{}".format(*operands)


def _references_into_arena(declaration: re.Match[str]) -> str:
    element, references = " ".join(declaration[1].split()), []
    for declarator in syntax.split_at_commas(" ".join(declaration[2].split())):
        name = declarator.partition("[")[0].strip()
        references.append(
            f"struct mtl_{name} {{ {element} {declarator}; }}; "
            f"threadgroup auto& {name} = mtl::threadgroup_variable<mtl_{name}>()->{name};"
        )
    return " ".join(references) + "\n" * declaration[0].count("\n")
