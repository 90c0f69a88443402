"""Turns preprocessed Metal into C++ for OpenCL, line for line, and appends an entry point for each kernel."""

import re

from lowbit.metal_kernels.emulator import syntax
from lowbit.metal_kernels.emulator.signature import Signature, read_signature

ENTRY_PREFIX = "mtl_kernel_"

_OPENCL_KEYWORDS = re.compile(r"\b(global|local|generic|pipe|read_only|write_only|read_write)\b")
_BFLOAT_LITERAL = re.compile(r"\b(\d+\.\d*(?:e[-+]?\d+)?)(?:bf|BF)\b")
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
            entries.append(_entry_point(host_name, head["function"], instance and head["parameters"], declared[name]))
        pieces += [source[copied:start], _plain(source[start:end])]
        copied = end
    return "\n".join(["".join(pieces) + source[copied:], *entries]), kernels


def _plain(declaration: str) -> str:
    return syntax.KERNEL_WORD.sub("", syntax.without_attributes(declaration))


def _entry_point(host_name: str, function: str, parameters: object, signature: Signature) -> str:
    # An instantiation may leave template arguments to be deduced from its parameters.
    pointer = f"static_cast<void (*){parameters}>(&{function})" if parameters else f"&{function}"
    return (
        f'extern "C" __attribute__((visibility("default"))) void {ENTRY_PREFIX}{host_name}() '
        f"{{ mtl::enter<{', '.join(map(str, signature.slots))}>({pointer}); }}"
    )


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
