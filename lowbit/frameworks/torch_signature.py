"""A call's signature: its arguments, less the tensors' values and addresses. Backends key their caches on it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lowbit.tensor import QuantizedTensor

_TENSORS = (Tensor, torch.nn.Parameter)
_BYTES = torch.uint8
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
            # A model's weights are read on every call, so this takes the few facts that, with the format, fix a layout.
            arrays = value.arrays
            key += value.format, value.shape, value.block_size, value.nested_block_size, *arrays
            for array in arrays.values():
                if type(array) not in _TENSORS or not array.is_contiguous() or not (address := array.data_ptr()):
                    return False
                if (dtype := array.dtype) is not _BYTES and array.is_neg():
                    return False
                addresses.append(address)
                key += dtype, array.get_device(), address & 15
            tensors += arrays.values()
            key += (data := arrays["data"]).nbytes, data.is_cuda
        elif kind is tuple or kind is list:
            key += list, len(value)
            if not describe_call(value, key, tensors, addresses):
                return False
        else:
            return False
    return True
