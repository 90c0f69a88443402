"""A call's signature: its arguments, less the tensors' values and addresses. Backends key their caches on it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lowbit.tensor import QuantizedTensor

_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = frozenset({bool, int, float, str, torch.dtype})


def describe_call(values: Iterable[Any], key: list[Any], tensors: list[Tensor], addresses: list[int]) -> bool:
    """Extends the three lists. Gives False if a value is of a kind whose signature it does not know."""
    for value in values:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind in _TENSORS:
            if not (address := value.data_ptr()) or value.is_neg():  # a lazily zero tensor has no address
                return False
            tensors.append(value)
            addresses.append(address)
            key += value.shape, value.stride(), value.dtype, value.device, address & 15
        elif kind in _SCALARS:
            key += kind, value
        elif kind is QuantizedTensor:
            key += value.format, value.shape, value.block_size, value.nested_block_size, *value.arrays
            for array in value.arrays.values():
                if type(array) not in _TENSORS or not array.is_contiguous():
                    return False
                if not (address := array.data_ptr()) or array.is_neg():
                    return False
                tensors.append(array)
                addresses.append(address)
                key += array.nbytes, array.dtype, array.get_device(), address & 15
            key.append(array.device)
        elif kind is tuple or kind is list:
            key += list, len(value)
            if not describe_call(value, key, tensors, addresses):
                return False
        else:
            return False
    return True
