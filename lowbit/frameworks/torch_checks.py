"""The checks that only torch backends need: where tensors live, and what a written tensor may overlap."""

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lowbit.arrays import dtype_name

OVERLAP_SEARCH_STEPS = 10**6  # an exact overlap test is NP-hard; slices and transposes need a few steps

NamedTensors = Sequence[tuple[str, torch.Tensor]]


def torch_dtype(dtype: Any) -> torch.dtype:
    """The torch dtype for any framework's spelling."""
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype))


def common_device(op: str, kinds: Sequence[str], tensors: NamedTensors) -> torch.device:
    """The one device of all the tensors. Its type must be among `kinds`."""
    first = tensors[0][0]
    for name, tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            argument, packed, _ = name.partition(".")
            cure = f" Use {argument}.to(device)." if packed else ""
            raise TypeError(f"{op}: {argument} holds a {type(tensor).__name__}, but must hold a torch tensor.{cure}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{op}: {name} has layout {tensor.layout}, but must be dense.")
        if name == first:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{op}: {name.partition('.')[0]} is on {tensor.device}, but {first} is on {device}.")
    if torch.version.hip and device.type == "cuda":
        raise ValueError(f"{op}: {first} is on {device}, an AMD GPU under ROCm, which lowbit has no kernels for.")
    if device.type not in kinds:
        raise ValueError(f"{op}: {first} is on {device}, but this backend runs on {' or '.join(kinds)}.")
    return device


def check_writable(op: str, name: str, target: torch.Tensor, others: NamedTensors) -> None:
    """Refuses a target whose elements share memory with each other, or with one of `others`."""
    if target.is_neg() or target._is_zerotensor():
        raise ValueError(f"{op}: {name} is a lazily negated or zero tensor, which cannot be written. Use a plain one.")
    if not target.is_contiguous() and target.numel() and _overlaps_itself(tuple(target.shape), target.stride()):
        kind = "is broadcast" if 0 in target.stride() else "repeats memory"
        raise ValueError(f"{op}: {name} {kind} (strides {list(target.stride())}), so its elements overlap.")
    for other, tensor in others:
        if _storages_meet(tensor, target) and _share_memory(_addresses_of(tensor), _addresses_of(target)):
            raise ValueError(f"{op}: {name} overlaps {other.partition('.')[0]}, but must have memory of its own.")


def clashes(tensors: Sequence[torch.Tensor], written: Sequence[bool]) -> list[tuple[int, int, int, int]]:
    """For each pair with a written tensor, `(i, j, low, high)`.

    Tensors of these layouts can share memory only if `low < address[j] - address[i] < high`.
    """
    spans = [(1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))) * x.element_size() for x in tensors]
    pairs = itertools.combinations(range(len(tensors)), 2)
    return [(i, j, -spans[j], spans[i]) for i, j in pairs if written[i] or written[j]]


def _storages_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    distance = second.data_ptr() - first.data_ptr()
    # An MPS storage's pointer is a buffer's handle, not an address.
    return distance == 0 if a.is_mps else -second.nbytes() < distance < first.nbytes()


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Two equal addresses first differ in some axis, and a shift moves one of them to that axis's index 0."""
    array = _addresses(1, 1, shape, strides)
    tails = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_share_memory(tail[:1], tail[1:]) for tail in tails)


def _share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=OVERLAP_SEARCH_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses_of(tensor: torch.Tensor) -> np.ndarray:
    return _addresses(tensor.data_ptr() or 1, tensor.element_size(), tuple(tensor.shape), tensor.stride())


def _addresses(start: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """An array at these addresses, for NumPy's exact overlap test. Its memory is never read."""
    interface = {"version": 3, "typestr": f"|V{size}", "data": (start, True), "shape": shape}
    interface["strides"] = tuple(stride * size for stride in strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface))
