"""Reads a kernel's parameter list: where each value comes from."""

import itertools
import re
from dataclasses import dataclass

from lowbit.metal_kernels.emulator.limits import MAX_BUFFERS
from lowbit.metal_kernels.emulator.syntax import attributes, split_at_commas

_POSITIONS = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
    "dispatch_threads_per_threadgroup",
    "threadgroups_per_grid",
)
# In the order of the enum in runtime.h.
BUILTINS = (
    *_POSITIONS,
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "threads_per_simdgroup",
    "thread_index_in_quadgroup",
    "quadgroup_index_in_threadgroup",
)


@dataclass(frozen=True)
class Signature:
    slots: tuple[int, ...]  # for each parameter, the index of its buffer, its threadgroup memory or its built-in
    buffers: dict[int, bool]  # by index: whether the kernel may write it
    threadgroup_arguments: tuple[int, ...]  # their indices


def read_signature(kernel: str, parameter_list: str) -> Signature:
    parameters = [(text, *_source_of(text)) for text in split_at_commas(parameter_list)]
    widths = {
        "".join(re.findall(r"\bu(?:int|short)([23])\b", text)) for text, kind, _ in parameters if kind in _POSITIONS
    }
    if len(widths) > 1:
        raise SyntaxError(f"{kernel}: positions and sizes must all have the same number of components")

    taken = {(kind, index) for _, kind, index in parameters}
    slots: list[int] = []
    buffers: dict[int, bool] = {}
    threadgroup_arguments: list[int] = []
    for text, kind, index in parameters:
        if kind in BUILTINS:
            slots.append(BUILTINS.index(kind))
            continue
        if kind not in ("buffer", "threadgroup"):
            raise SyntaxError(f"{kernel}: the emulator cannot bind `{text}`")
        if kind == "buffer" and not re.search(r"\b(device|constant)\b.*[*&]", text, re.S):
            raise SyntaxError(f"{kernel}: `{text}` must be a device or constant pointer or reference")
        if index and not index.isdigit():
            raise SyntaxError(f"{kernel}: the emulator needs a literal {kind} index in `{text}`")
        slot = int(index) if index else next(free for free in itertools.count() if (kind, str(free)) not in taken)
        taken.add((kind, str(slot)))
        if slot >= MAX_BUFFERS:
            raise SyntaxError(f"{kernel}: limit: {kind} index {slot}, but a kernel has {MAX_BUFFERS} buffers at most")
        # Arguments that exist only under a function constant may share an index.
        if slot in (buffers if kind == "buffer" else threadgroup_arguments) and "function_constant" not in text:
            raise SyntaxError(f"{kernel}: {kind} index {slot} is repeated")
        slots.append(slot)
        if kind == "buffer":
            buffers[slot] = buffers.get(slot, False) or not re.search(r"\b(const|constant)\b.*[*&]", text, re.S)
        else:
            threadgroup_arguments.append(slot)
    return Signature(tuple(slots), buffers, tuple(threadgroup_arguments))


def _source_of(parameter: str) -> tuple[str, str]:
    """The attribute that says where a parameter's value comes from, and its index, if it has one."""
    named = (item for item in attributes(parameter).items() if item[0] not in ("function_constant", "maybe_unused"))
    return next(named, ("threadgroup" if re.search(r"\bthreadgroup\b", parameter) else "buffer", ""))
