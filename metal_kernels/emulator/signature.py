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
)


@dataclass(frozen=True)
class Signature:
    slots: tuple[int, ...]  # for each parameter, the index of its buffer or of its built-in
    buffers: dict[int, bool]  # by index: whether the kernel may write it


def read_signature(kernel: str, parameter_list: str) -> Signature:
    parameters = [
        (text, *next(iter(attributes(text).items()), ("buffer", ""))) for text in split_at_commas(parameter_list)
    ]
    widths = {
        "".join(re.findall(r"\bu(?:int|short)([23])\b", text)) for text, kind, _ in parameters if kind in _POSITIONS
    }
    if len(widths) > 1:
        raise SyntaxError(f"{kernel}: positions and sizes must all have the same number of components")

    taken = {int(index) for _, kind, index in parameters if kind == "buffer" and index.isdigit()}
    unclaimed = (index for index in itertools.count() if index not in taken)
    slots: list[int] = []
    buffers: dict[int, bool] = {}
    for text, kind, index in parameters:
        if kind in BUILTINS:
            slots.append(BUILTINS.index(kind))
            continue
        if kind != "buffer" or re.search(r"\bthreadgroup\b", text):
            raise SyntaxError(f"{kernel}: torch's compile_shader cannot bind `{text}`")
        if not re.search(r"\b(device|constant)\b.*[*&]", text, re.S):
            raise SyntaxError(f"{kernel}: `{text}` must be a device or constant pointer or reference")
        if index and not index.isdigit():
            raise SyntaxError(f"{kernel}: the emulator needs a literal buffer index in `{text}`")
        slot = int(index) if index else next(unclaimed)
        if slot in buffers:
            raise SyntaxError(f"{kernel}: buffer index {slot} is repeated")
        if slot >= MAX_BUFFERS:
            raise SyntaxError(f"{kernel}: limit: buffer index {slot}, but a kernel has {MAX_BUFFERS} buffers at most")
        slots.append(slot)
        buffers[slot] = not re.search(r"\b(const|constant)\b.*[*&]", text, re.S)
    return Signature(tuple(slots), buffers)
