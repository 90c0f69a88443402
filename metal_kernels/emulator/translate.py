"""Turns preprocessed Metal into C++ for OpenCL, line for line, and appends an entry point for each kernel."""

import re
from collections.abc import Collection, Mapping

from lowbit.metal_kernels.emulator import syntax
from lowbit.metal_kernels.emulator.signature import Signature, read_signature

ENTRY_PREFIX = "mtl_kernel_"

_OPENCL_KEYWORDS = re.compile(r"\b(global|local|generic|pipe|read_only|write_only|read_write)\b")
_NUMBER = r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)"
_BFLOAT_LITERAL = re.compile(rf"{_NUMBER}bf\b", re.I)
_PLAIN_LITERAL = re.compile(rf"{_NUMBER}(?![\w.])", re.I)
_ARRAY_PARAMETER = re.compile(r"(?<=[(,])(\s*)((?:const\s+)?\w+\s+\w+\s*\[\w*\]\s*)(?=[,)])")
_PARENTHESES = r"\((?:[^()]|\([^()]*\))*\)"
_HEAD = rf"\*?[A-Za-z_]\w*|\*(?:{_PARENTHESES})+\w*|{_PARENTHESES}(?=\[)"
_LVALUE = rf"\s*(?:{_HEAD})(?:\.\w+|->\w+|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*\s*"
_OBJECT = rf"{_LVALUE}|\s*\w+(?:<[^<>;]*>)?{_PARENTHESES}\s*"  # or a temporary
_VECTOR = rf"\s*(?:bool|u?char|u?short|u?int|u?long|half|b?float)[234]{_PARENTHESES}\s*"
_CONDITIONAL = re.compile(rf"\?((?:[^?:;]|::)*+):((?:{_OBJECT}|\s*0\s*)(?=[;,)]))?")
_FUNCTION_POINTER = re.compile(r"([<,]\s*\w+\s*)\(\s*\*\s*(\w+)\s*\)(?=\s*\()")
_METHOD_SPACE = re.compile(r"(?<=\))\s*(?:const\s+)?(thread|threadgroup|device|constant)\b(?=\s*(?::|=|noexcept|$))")
_CONSTANT = re.compile(
    r"\bconstant\s+(?:const\s+)?(?P<type>\w+)\s+(?P<name>\w+)\s*"
    r"(?:\[\[\s*function_constant[^\]]*\]\]\s*|=(?P<value>[^;{}]*));"
)
_KERNEL_HEAD = re.compile(
    r"\s*(?P<template>template\s*(?P<generic><.*?>)?)?\s*(?:void|decltype\s*\(.*\)|\w+)\s+"
    r"(?P<function>(?P<name>\w+)\s*(?P<arguments><[^()]*>)?)\s*(?P<parameters>\(.*\))?\s*",
    re.S,
)

_METHODS = {"threadgroup": "MTL_THREADGROUP_METHOD", "device": "MTL_DEVICE_METHOD"}
# A temporary has no address space in clang, so only a constructor without one can make it. The rest need only differ.
_CONSTRUCTORS = {"thread": "", "threadgroup": "__constant", "device": "__local", "constant": "__global"}


def translate(
    source: str, constants: Mapping[str, float], wanted: Collection[str] | None
) -> tuple[str, dict[str, Signature]]:
    """Returns the translation, and the signature of each wanted kernel by the name that the host calls it."""
    source, kernels = _plain_functions_for_kernels(_with_function_constants(source, constants), wanted)
    source = syntax.without_attributes(source)
    source = _FUNCTION_POINTER.sub(r"\1(&\2)", source)  # clang would give the function an address space
    source = _requalify_methods(source)
    source = _OPENCL_KEYWORDS.sub(r"\1_", source)
    source = _BFLOAT_LITERAL.sub(r"bfloat(\1f)", source)
    source = _PLAIN_LITERAL.sub(r"\1f", source)  # inside a template, clang would compute with it in double
    source = _ARRAY_PARAMETER.sub(_in_thread_space, source)
    source = _CONDITIONAL.sub(_copy_operands, source)
    source = syntax.THREADGROUP_VARIABLES.sub(_references_into_arena, source)
    source = source.replace("#pragma METAL fp contract", "#pragma clang fp contract")
    return source, kernels


def _with_function_constants(source: str, values: Mapping[str, float]) -> str:
    """Gives each function constant its value. One that has none, or derives from such a one, faults when it is read."""
    declared: set[str] = set()
    unset: set[str] = set()

    def define(constant: re.Match[str]) -> str:
        kind, name, derived = constant.groups()
        if derived is None:
            declared.add(name)
        elif unset.isdisjoint(re.findall(r"\w+", derived)):
            return constant[0]
        if derived is None and name in values:
            definition = f"constexpr constant {kind} {name} = {kind}({+values[name]!r});"
        else:
            unset.add(name)
            definition = f"static constant {kind}& {name} = MTL_UNSET_CONSTANT({kind});"
        return definition + "\n" * constant[0].count("\n")

    source = _CONSTANT.sub(define, source)
    if unknown := sorted(values.keys() - declared):
        raise ValueError(
            f"constants names {unknown[0]!r}, but the shader's function constants are: "
            f"{', '.join(sorted(declared)) or 'none'}."
        )
    return re.sub(
        r"\bis_function_constant_defined\s*\(\s*(\w+)\s*\)", lambda call: str(call[1] in values).lower(), source
    )


def _plain_functions_for_kernels(source: str, wanted: Collection[str] | None) -> tuple[str, dict[str, Signature]]:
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
        declaration = _plain(source[start:end])
        if instance or (terminator == "{" and not head["generic"]):
            host_name = "".join(re.findall(r'"(.*?)"', syntax.attributes(text).get("host_name", ""))) or name
            if wanted is None or host_name in wanted:
                kernels[host_name] = declared[name]
                parameters = head["parameters"] if instance else None
                entries.append(_entry_point(host_name, head["function"], parameters, declared[name]))
            else:  # clang emits no code for either
                declaration = "\n" * declaration.count("\n") if instance else f"inline {declaration}"
        pieces += [source[copied:start], declaration]
        copied = end
    if missing := sorted(set(wanted or ()) - kernels.keys()):
        raise ValueError(f"kernels names {missing[0]!r}, but the shader has no such kernel.")
    return "\n".join(["".join(pieces) + source[copied:], *entries]), kernels


def _requalify_methods(source: str) -> str:
    """Gives methods the address spaces that clang can use."""
    pieces, copied = [], 0
    for text, _, start, _, enclosing in syntax.statements(source):
        if not enclosing or not (space := _METHOD_SPACE.search(text)):
            continue
        owner = re.findall(r"\b(?:struct|class)\s+(\w+)", enclosing[-1])
        constructor = owner and re.search(rf"\b{owner[-1]}\s*\(", text[: space.start()])
        spelling = (_CONSTRUCTORS if constructor else _METHODS).get(space[1], space[1])
        pieces += [source[copied : start + space.start(1)], spelling]
        copied = start + space.end(1)
    return "".join(pieces) + source[copied:]


def _plain(declaration: str) -> str:
    return syntax.KERNEL_WORD.sub("", syntax.without_attributes(declaration))


def _entry_point(host_name: str, function: str, parameters: str | None, signature: Signature) -> str:
    # An instantiation may leave template arguments to be deduced from its parameters.
    pointer = f"static_cast<void (*){parameters}>(&{function})" if parameters else f"&{function}"
    slots = ", ".join(map(str, signature.slots))
    return f"MTL_ENTRY void {ENTRY_PREFIX}{host_name}() {{ mtl::enter<{slots}>({pointer}); }}"


def _in_thread_space(parameter: re.Match[str]) -> str:
    """An array parameter needs no address space. Without one, clang would deduce it as part of the element's type."""
    is_expression = parameter[2].startswith("sizeof")
    return parameter[0] if is_expression else f"{parameter[1]}thread {parameter[2]}"


def _copy_operands(conditional: re.Match[str]) -> str:
    """Copies the variables in `c ? p[i] : T(0)`, since class objects in different spaces have no common type."""
    first, second = operands = conditional.groups("")
    if any(re.fullmatch(rf"{_LVALUE}|{_VECTOR}", text) for text in operands):
        first, second = (f" mtl::copy({text})" if re.fullmatch(_OBJECT, text) else text for text in operands)
    if second.strip() == "0":  # bfloat, being a class here, converts to int as well as from it
        second = second.replace("0", f"mtl::zero_beside<decltype({' '.join(first.split())})>()")
    return f"?{first}:{second}"


def _references_into_arena(declaration: re.Match[str]) -> str:
    element, references = " ".join(declaration[1].split()), []
    for declarator in syntax.split_at_commas(" ".join(declaration[2].split())):
        name = declarator.partition("[")[0].strip()
        references.append(
            f"struct mtl_{name} {{ {element} {declarator}; }}; "
            f"threadgroup auto& {name} = mtl::threadgroup_variable<mtl_{name}>()->{name};"
        )
    return " ".join(references) + "\n" * declaration[0].count("\n")
