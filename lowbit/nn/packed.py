"""A QuantizedTensor as module state: it moves, is offloaded and is saved with the module, but is never cast."""

import copy
import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from lowbit.arrays import describe, dtype_name, to_torch
from lowbit.formats import find_format
from lowbit.formats.builtin import BUILT_IN
from lowbit.formats.description import fingerprint
from lowbit.tensor import QuantizedTensor

# Version 1 held float arrays as floats. Version 2 holds their bits as integers, and names the dtypes.
STATE_VERSION = 2
DESCRIPTION = "_extra_state"  # torch's name for it in a state_dict

_FIELDS = ("format", "shape", "block_size", "nested_block_size")
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HOST_ALIGNMENT = 64  # XLA copies a host buffer that is less aligned, on every call


class KeepsPackedFrozen(nn.Module):
    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """torch's own would raise on a packed array."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and (parameter.is_floating_point() or parameter.is_complex()))
        return self


class PackedWeight(nn.Module):
    """Each array is a frozen integer Parameter.

    They are Parameters because accelerate offloads, and transformers ties, only those. Float arrays are held as their
    bits because these libraries cast float Parameters, train them, and take the model's dtype from the first.
    """

    _is_hf_initialized = True  # or transformers would fill it with random numbers

    def __init__(self, w: QuantizedTensor) -> None:
        super().__init__()
        self.format, self.shape = w.format, w.shape
        self.block_size, self.nested_block_size = w.block_size, w.nested_block_size
        self.float_dtypes: dict[str, torch.dtype] = {}
        for name, array in w.arrays.items():
            tensor = to_torch(array).detach()
            if tensor.is_floating_point():
                self.float_dtypes[name] = tensor.dtype
            # load_state_dict writes in place, which must not reach the caller's array.
            tensor = tensor.clone() if tensor.is_cpu else tensor
            self.register_parameter(name, nn.Parameter(_bits(tensor), requires_grad=False))

    def forward(self) -> QuantizedTensor:
        """The tensor, for use now: accelerate wraps this method to fetch arrays that are offloaded."""
        return self.tensor()

    def tensor(self, kind: type[QuantizedTensor] = QuantizedTensor) -> Any:
        """Over the arrays where they are, which is the meta device if they are offloaded."""
        arrays: dict[str, Any] = dict(self._parameters)
        for name, dtype in self.float_dtypes.items():
            arrays[name] = arrays[name].view(dtype)
        return kind(self.format, self.shape, arrays, self.block_size, self.nested_block_size)

    def tied(self) -> "PackedWeight":
        """Another module over the same Parameters. As with dense layers, each can be offloaded by itself."""
        twin = PackedWeight(self.tensor().map(lambda array: array.to("meta")))
        twin._parameters.update(self._parameters)
        return twin

    def description(self) -> dict[str, Any]:
        """What the bytes mean."""
        dtypes = {name: dtype_name(dtype) for name, dtype in self.float_dtypes.items()}
        fields = {name: getattr(self, name) for name in _FIELDS} | {"shape": list(self.shape)}
        if self.format not in BUILT_IN:
            fields["declaration"] = fingerprint(find_format(self.format, "state_dict"))
        return {"version": STATE_VERSION, **fields, "float_dtypes": dtypes}

    def get_extra_state(self) -> Tensor:
        """The description as JSON. It is a tensor so that safetensors can store it."""
        return torch.tensor(list(json.dumps(self.description()).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `_load_from_state_dict` has seen that it is this module's own."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and param.is_cpu and param.data_ptr() % _HOST_ALIGNMENT:
            param.data = param.data.clone()  # as one from a safetensors file may be
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return f"{self.format}, shape {list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """This is behind `.to` and its like. `.type(dtype)` would cast even integers."""

        def move(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Several formats have the same size, so the arrays' shapes alone would let the wrong bytes in."""
        errors, given = arguments[-1], [name for name in self._parameters if prefix + name in state_dict]
        saved, own = read_description(state_dict.get(prefix + DESCRIPTION)), self.description()
        holds_floats = saved.get("version") == 1
        if holds_floats:
            saved |= {"version": STATE_VERSION, "float_dtypes": own["float_dtypes"]}
        if given and saved != own:
            found = json.dumps(saved) if saved else "not described"
            errors.append(f"{prefix}data is {found} in the state_dict, but {json.dumps(own)} in the module.")
            return
        state_dict = copy.copy(state_dict)
        for name in given:
            array, dtype = state_dict[prefix + name], self.get_parameter(name).dtype
            dtype = self.float_dtypes.get(name, dtype) if holds_floats else dtype
            if not isinstance(array, Tensor) or array.dtype != dtype:
                errors.append(
                    f"{prefix}{name} is {describe(array)} in the state_dict, but must be {dtype_name(dtype)}."
                )
                return
            state_dict[prefix + name] = _bits(array)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def read_description(state: Tensor | None) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        return {} if state is None else dict(json.loads(bytes(state.to(torch.uint8).tolist())))
    except (TypeError, ValueError):
        return {}


def _bits(array: Tensor) -> Tensor:
    return array.view(_INTEGER_OF_SIZE[array.element_size()]) if array.is_floating_point() else array
