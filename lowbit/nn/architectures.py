"""The GGUF architectures that load, and what their metadata means to llama.cpp, as transformers settings.

Tensor names are not listed here: they come from the `gguf` package's map, which the converter also uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lowbit.nn.metadata import Metadata
from lowbit.nn.rope_settings import Rope

Settings = dict[str, Any]

_MAX_LAYERS = 512  # llama.cpp's limit


@dataclass(frozen=True)
class Architecture:
    """How a transformers model differs from its GGUF file.

    Attributes:
        model_type: transformers' name.
        own_settings: What it adds to those of `decoder_settings`, or changes.
        adjacent_rope: Q and K rows are ordered to rotate adjacent channels, where transformers rotates split halves.
        norm_offset: The file adds this to the weights of norms, where transformers adds it as it runs.
        rope_freqs: A tensor of that name divides the RoPE frequencies.
    """

    model_type: str
    own_settings: Callable[[Metadata, Settings], Settings]
    adjacent_rope: bool = False
    norm_offset: float = 0
    rope_freqs: bool = False


def decoder_settings(metadata: Metadata) -> Settings:
    """From the keys that llama.cpp reads for every architecture."""
    layers = _layer_count(metadata)
    width, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    kv_heads = metadata.size("attention.head_count_kv", heads)
    head_dim = metadata.size("attention.key_length", max(width // heads, 1))
    if heads % kv_heads:
        raise metadata.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
    if head_dim % 2:
        raise metadata.error(f"the head size is {head_dim}, but RoPE needs an even one.")
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata.require(key, head_dim)
        metadata.require(f"{key}_swa", head_dim)
    metadata.require("attention.causal", True)
    metadata.require("nextn_predict_layers", 0)
    metadata.require("expert_group_count", 0, 1)
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.integer("context_length", least=1),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": Rope.read(metadata).parameters(head_dim),
        "attention_bias": _has_bias(metadata, "attn_"),
        "tie_word_embeddings": "output.weight" not in metadata.weights,
    }


def _layer_count(metadata: Metadata) -> int:
    layers = metadata.integer("block_count", least=1)
    stored = len({name.split(".")[1] for name in metadata.weights if name.startswith("blk.")})
    if layers != stored:
        raise metadata.wrong("block_count", f"{stored}, the number of blocks that the file has tensors for")
    if layers > _MAX_LAYERS:
        raise metadata.wrong("block_count", f"at most {_MAX_LAYERS}")
    return layers


def _has_bias(metadata: Metadata, kind: str) -> bool:
    return any(f".{kind}" in name and name.endswith(".bias") for name in metadata.weights)


def _dense(metadata: Metadata, shared: Settings) -> Settings:
    return {"intermediate_size": metadata.size("feed_forward_length")}


def _llama(metadata: Metadata, shared: Settings) -> Settings:
    metadata.require("expert_count", 0)  # Mixtral's files call themselves llama
    return _dense(metadata, shared) | {"mlp_bias": _has_bias(metadata, "ffn_")}


def _qwen3_moe(metadata: Metadata, shared: Settings) -> Settings:
    experts, used = metadata.size("expert_count"), metadata.size("expert_used_count")
    if used > experts:
        raise metadata.wrong("expert_used_count", f"at most the {experts} experts")
    if metadata.value("expert_feed_forward_length", 0):
        hidden = metadata.size("expert_feed_forward_length")
    else:
        hidden = metadata.size("feed_forward_length") // used
    return {
        "intermediate_size": metadata.size("feed_forward_length", hidden),
        "num_experts": experts,
        "num_experts_per_tok": used,
        "moe_intermediate_size": hidden,
        "norm_topk_prob": True,  # whatever `expert_weights_norm` says
    }


def _gemma2(metadata: Metadata, shared: Settings) -> Settings:
    layer_types, rope = _layer_types(metadata, shared, period=2), Rope.read(metadata)
    # Sliding layers take the factor even if the scaling is "none".
    scaling = "linear" if rope.scaling == "none" else rope.scaling
    sliding = replace(rope, base=metadata.number("rope.freq_base_swa", rope.base, above=1), scaling=scaling)
    ropes = [(sliding if kind == "sliding_attention" else rope).parameters(shared["head_dim"]) for kind in layer_types]
    if any(each != ropes[0] for each in ropes):
        raise metadata.error(
            "gemma2.rope.freq_base_swa or gemma2.rope.scaling.factor gives the sliding layers a RoPE of their own, "
            "but transformers' Gemma 2 has one for all layers."
        )
    return _gemma(metadata, shared, layers_of_27b=46) | {
        "layer_types": layer_types,
        "rope_parameters": ropes[0],
        "sliding_window": metadata.integer("attention.sliding_window", 4096, least=1),
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50, above=0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30, above=0),
    }


def _gemma3(metadata: Metadata, shared: Settings) -> Settings:
    window, layers = metadata.integer("attention.sliding_window", 0), shared["num_hidden_layers"]
    sliding = replace(Rope.read(metadata), base=metadata.number("rope.freq_base_swa", 10000, above=1), scaling="none")
    layer_types = _layer_types(metadata, shared, period=6) if window else ["full_attention"] * layers
    ropes = {"full_attention": shared["rope_parameters"], "sliding_attention": sliding.parameters(shared["head_dim"])}
    return _gemma(metadata, shared, layers_of_27b=62) | {
        "layer_types": layer_types,
        "rope_parameters": ropes,
        "sliding_window": window or shared["max_position_embeddings"],
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
    }


def _gemma(metadata: Metadata, shared: Settings, layers_of_27b: int) -> Settings:
    """No key holds the query scale. Only the 27B models depart from the head size, and their depth tells them apart."""
    is_27b = shared["num_hidden_layers"] == layers_of_27b
    scalar = shared["hidden_size"] // shared["num_attention_heads"] if is_27b else shared["head_dim"]
    return _dense(metadata, shared) | {"query_pre_attn_scalar": scalar}


def _layer_types(metadata: Metadata, shared: Settings, period: int) -> list[str]:
    """The pattern is a flag for each layer, or a period whose last layer sees the whole context (with 0, none does)."""
    key, layers = "attention.sliding_window_pattern", shared["num_hidden_layers"]
    if isinstance(metadata.value(key, period), list):
        if len(slides := metadata.items(key, (bool, int))) != layers:
            raise metadata.wrong(key, f"a period, or a flag for each of the {layers} layers")
    else:
        period = metadata.integer(key, period)
        slides = [not period or (layer + 1) % period for layer in range(layers)]
    return ["sliding_attention" if flag else "full_attention" for flag in slides]


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, adjacent_rope=True, rope_freqs=True),
    "qwen2": Architecture("qwen2", _dense),
    "qwen3": Architecture("qwen3", _dense),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "gemma2": Architecture("gemma2", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
}
