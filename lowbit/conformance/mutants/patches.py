"""Backends that differ from lowbit's own by one edit, which leave everything as it was between calls."""

import ast
import contextlib
import functools
import importlib
import json
import linecache
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

from lowbit import ops
from lowbit.caches import clear_caches
from lowbit.conformance.backends import Backend
from lowbit.formats import FORMATS, register_format
from lowbit.formats.description import describe_format, format_from
from lowbit.metal_kernels import launch, sources
from lowbit.metal_kernels.backend import BACKEND

Change = Callable[[str], str]


def triton_backend(op: str, module_name: str, change: Change) -> Backend:
    """The Triton backend, interpreted, with one top-level function of a module changed during each call."""
    package = importlib.import_module("lowbit.triton_kernels")
    module = importlib.import_module(f"{package.__name__}.{module_name}")
    code = _changed_function(Path(str(module.__file__)), change)
    target = getattr(module, code.co_name)
    if hasattr(target, "fn"):  # jitted
        function = FunctionType(code, vars(module), None, target.fn.__defaults__)
        function.__annotations__ = target.fn.__annotations__
        patch: tuple[Any, str, Any] = target, "fn", function
    else:
        patch = (
            target.definition.implementations["triton"] if hasattr(target, "definition") else target,
            "__code__",
            code,
        )

    @functools.wraps(getattr(package, op))
    def call(**arguments: Any) -> Any:
        with _replaced(*patch):
            return getattr(package, op)(**arguments)

    return Backend("triton", SimpleNamespace(**{op: call}), "interpreted", "cpu")


def metal_backend(op: str, file: str, change: Change) -> Backend:
    """The Metal backend, emulated, with one shader changed. It has its own caches of kernels and of calls."""
    edited, original, definition = change(sources.shader_source(file)), sources.shader_source, ops.OPS[op]
    kernels = functools.cache(launch._kernel.__wrapped__)
    run = BACKEND.eager(definition, definition.implementations["metal"])
    function = definition.public_function(lambda out, *rest: definition.returned(run(out, *rest), rest), with_out=True)

    @functools.wraps(function)
    def call(**arguments: Any) -> Any:
        with (
            mock.patch.object(sources, "shader_source", lambda name: edited if name == file else original(name)),
            mock.patch.object(launch, "_kernel", kernels),
        ):
            return function(**arguments)

    return Backend("metal", SimpleNamespace(**{op: call}), "emulated", "cpu")


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    clear_caches()
    try:
        yield
    finally:
        setattr(owner, name, original)
        clear_caches()


def _changed_function(path: Path, change: Change) -> CodeType:
    original = path.read_text(encoding="utf-8")
    source, unchanged = change(original), set(map(ast.dump, ast.parse(original).body))
    changed = [node for node in ast.parse(source).body if ast.dump(node) not in unchanged]
    if len(changed) != 1 or not isinstance(changed[0], ast.FunctionDef):
        raise ValueError(f"an edit of {path.name} must change exactly one function.")
    # Triton reads a kernel's text back through `inspect`, which looks here.
    file = f"{path} (edit {zlib.crc32(source.encode()):x})"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    return next(
        item for item in compile(source, file, "exec").co_consts if getattr(item, "co_name", "") == changed[0].name
    )


@contextlib.contextmanager
def misdeclared(name: str, change: Change) -> Iterator[str]:
    """Registers a format whose description is that of `name` after a change, but whose oracle is the same.

    It has a name of its own, which this yields, since compiled code is cached by name.
    """
    right = FORMATS[name]
    text, oracle = change(json.dumps(describe_format(right))), right.oracle
    assert oracle is not None
    wrong = replace(
        format_from(json.loads(text)),
        name=f"{name}_{zlib.crc32(text.encode()):x}",
        rule=right.rule,
        oracle=lambda w: oracle(replace(w, format=name)),
    )
    with mock.patch.dict(FORMATS):
        yield register_format(wrong).name
