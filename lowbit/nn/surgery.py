"""Turns a model's dense modules into packed ones, and back. A module stays the same object, with its hooks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lowbit.nn import experts
from lowbit.nn.classes import change_class, mixed
from lowbit.nn.layers import Embedding, Linear, PackedLayer
from lowbit.nn.packed import PackedWeight

ITSELF = ""  # the name of a packed layer within a module that is that layer


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in_features, out_features]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def dense_weights(module: Any) -> dict[str, Tensor]:
    """The module's own weights that can be packed, as `[..., out, in]`, by the names of their layers within it."""
    if isinstance(module, PackedLayer | NonDynamicallyQuantizableLinear):  # MultiheadAttention reads the second
        return {}
    if is_conv1d(module):
        return {ITSELF: module.weight.T}
    return {ITSELF: module.weight} if isinstance(module, nn.Linear | nn.Embedding) else experts.dense_experts(module)


def layer_name(module_name: str, part: str) -> str:
    return ".".join(filter(None, (module_name, part)))


def obstacle(module: Any) -> str | None:
    """Why a module that has `dense_weights` cannot be packed."""
    if any(w.is_meta for w in dense_weights(module).values()):
        return "its weight is on the meta device, so it has no values"
    if ITSELF in dense_weights(module) and type(module._parameters.get("weight")) is not nn.Parameter:
        return "its weight is not a plain Parameter"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight on each call"
    return None


def pack(module: Any, weights: Mapping[str, PackedWeight], backend: str | None) -> None:
    """`weights` has the keys of `dense_weights`."""
    if ITSELF in weights:
        if is_conv1d(module):
            module.out_features, module.in_features = weights[ITSELF].shape
        dtype = module._parameters.pop("weight").dtype
        change_class(module, _packed_class(module))
        module.hold(weights[ITSELF].tied(), dtype, backend)
    else:
        experts.pack_experts(module, weights, backend)
    if type(module) not in (Linear, Embedding, _PackedConv1D) and _follow_state not in _state_hooks(module):
        module.register_load_state_dict_pre_hook(_follow_state)


def packed_layers(module: nn.Module) -> dict[str, PackedLayer]:
    """The layers that `unpack` makes dense."""
    if isinstance(module, Linear | Embedding):
        return {ITSELF: module}
    return experts.packed_experts(module)


def unpack(module: Any, requires_grad: bool, weight: nn.Parameter | None = None) -> None:
    """`weight` is that of a tied layer, to be used in place of a new one."""
    if not isinstance(module, PackedLayer):
        experts.unpack_experts(module, requires_grad)
        return
    module.weight = nn.Parameter(module.dequantize(), requires_grad) if weight is None else weight
    if isinstance(module, _Conv1DAsLinear):
        from transformers.pytorch_utils import Conv1D

        change_class(module, Conv1D)
        module.weight = nn.Parameter(module.weight.T.contiguous(), requires_grad)


def drop_state_hook(module: nn.Module) -> None:
    for key, hook in zip(list(module._load_state_dict_pre_hooks), _state_hooks(module)):
        if hook is _follow_state:
            del module._load_state_dict_pre_hooks[key]


def _state_hooks(module: nn.Module) -> list[Any]:
    return [getattr(wrapped, "hook", wrapped) for wrapped in module._load_state_dict_pre_hooks.values()]


def _follow_state(module: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Version 1 left subclasses and most experts dense, so a state of that version makes them dense again."""
    parts = ["weight" if part == ITSELF else part for part in packed_layers(module)]
    # A saved folder has an empty tensor under each such key.
    if any(prefix + part in state_dict and state_dict[prefix + part].numel() for part in parts):
        unpack(module, requires_grad=True)


def _packed_class(module: nn.Module) -> type[nn.Module]:
    """A subclass keeps its own methods: its `super().forward` is the packed layer's, and its `weight` acts dense."""
    dense, packed = type(module), Embedding if isinstance(module, nn.Embedding) else Linear
    if is_conv1d(module) or dense is _Conv1DAsLinear:
        return _PackedConv1D
    # transformers' initialisation must still reach a subclass, to compute the buffers that are not saved.
    return packed if dense is packed.dense_class else mixed(dense, (dense, packed), _is_hf_initialized=False)


class _Conv1DAsLinear(nn.Linear):
    """A packed Conv1D after a write. Its weight keeps the layout that the writer knows, and is saved in Conv1D's."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination[prefix + "weight"].T

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if prefix + "weight" in state_dict:
            state_dict = {**state_dict, prefix + "weight": state_dict[prefix + "weight"].T}
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class _PackedConv1D(Linear):
    dense_class = _Conv1DAsLinear
