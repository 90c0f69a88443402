"""Puts packed layers in the place of a model's dense ones."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import nn

from lowbit.nn.layers import Embedding, Experts, GatedExperts, Linear
from lowbit.nn.packed import PackedWeight, apply_without_casting

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of GatedExperts


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Qwen3MoeExperts"


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, or have its weight read by its parent."""
    return type(module) is nn.Linear


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `[in_features, out_features]`."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_embedding(module: nn.Module) -> bool:
    plain_or_gemmas = type(module) is nn.Embedding or hasattr(module, "scalar_embed_scale")
    return plain_or_gemmas and module.max_norm is None


def packed_twin(module: Any, weights: Sequence[PackedWeight], backend: str | None) -> nn.Module:
    """`module` over its one packed weight, or for experts over one for each of PROJECTIONS."""
    twin: nn.Module
    if is_linear(module) or is_conv1d(module):
        twin = Linear(weights[0], module.bias, backend=backend)
    elif isinstance(module, nn.Embedding):
        scale = getattr(module, "scalar_embed_scale", 1.0)
        twin = Embedding(weights[0], dtype=module.weight.dtype, scale=scale, backend=backend)
    else:
        gate, up, down = (Experts(weight, backend=backend) for weight in weights)
        twin = GatedExperts(gate, up, down, module.get_submodule("act_fn"))
    return twin.train(module.training)


def keep_rope_frequencies(model: nn.Module) -> None:
    """transformers lets `.to(torch.bfloat16)` round the frequencies, which spoils every late position."""
    for module in model.modules():
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            vars(module)["_apply"] = functools.partial(apply_without_casting, module)


def avoid_fused_encoders(model: nn.Module) -> None:
    """In eval mode, torch's encoders would hand their layers' weights to a dense kernel. These switches stop that."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        if any(isinstance(inner, Linear) for inner in module.modules()):
            is_stack = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)
