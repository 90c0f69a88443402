"""Puts packed layers in the place of a model's dense ones."""

import functools
from collections.abc import Sequence

from torch import nn

from lowbit.nn.layers import Embedding, Experts, GatedExperts, Linear
from lowbit.nn.packed import PackedWeight, apply_without_casting

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of GatedExperts


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Qwen3MoeExperts"


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, or have its weight read by its parent."""
    return type(module) is nn.Linear


def is_embedding(module: nn.Module) -> bool:
    plain_or_gemmas = type(module) is nn.Embedding or hasattr(module, "scalar_embed_scale")
    return plain_or_gemmas and module.max_norm is None


def packed_twin(module: nn.Module, weights: Sequence[PackedWeight], backend: str | None) -> nn.Module:
    """`module` over its one packed weight, or for experts over one for each of PROJECTIONS."""
    twin: nn.Module
    if isinstance(module, nn.Linear):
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
