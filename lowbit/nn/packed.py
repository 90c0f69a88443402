"""A QuantizedTensor as module state: it moves and is saved with the module, but is never cast."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.arrays import to_torch
from lowbit.tensor import QuantizedTensor

STATE_VERSION = 1


class PackedWeight(nn.Module):
    """Tied layers share one of these, and so stay tied through `.to` and `deepcopy`."""

    def __init__(self, w: QuantizedTensor) -> None:
        super().__init__()
        self.format, self.shape = w.format, w.shape
        self.block_size, self.nested_block_size = w.block_size, w.nested_block_size
        for name, array in w.arrays.items():
            tensor = to_torch(array).detach()
            # Host memory may be a read-only mapping of a file, and load_state_dict writes in place.
            self.register_buffer(name, tensor.clone() if tensor.is_cpu else tensor)

    def tensor(self) -> QuantizedTensor:
        return QuantizedTensor(self.format, self.shape, dict(self._buffers), self.block_size, self.nested_block_size)

    def get_extra_state(self) -> Tensor:
        """What the bytes mean, as JSON. It is a tensor so that safetensors can store it."""
        return torch.tensor(list(self._description().encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `_load_from_state_dict` has seen that it is this module's own."""

    def extra_repr(self) -> str:
        return f"{self.format}, shape {list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return apply_without_casting(self, fn, recurse)

    def _description(self) -> str:
        fields = ("format", "shape", "block_size", "nested_block_size")
        return json.dumps({"version": STATE_VERSION} | {name: getattr(self, name) for name in fields})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Several formats have the same size, so the arrays' shapes alone would let the wrong bytes in."""
        if any(prefix + name in state_dict for name in self._buffers):
            state = state_dict.get(prefix + "_extra_state")
            saved = "not described" if state is None else bytes(state.to(torch.uint8).tolist()).decode(errors="replace")
            if saved != self._description():
                errors = arguments[-1]
                errors.append(f"{prefix}data is {saved} in the state_dict, but {self._description()} in the module.")
                return
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def apply_without_casting(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """An `_apply`, which is behind `.to`, `.half()` and their like, that moves tensors but keeps their bits."""

    def move(tensor: Tensor) -> Tensor:
        converted = fn(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return nn.Module._apply(module, move, recurse)
