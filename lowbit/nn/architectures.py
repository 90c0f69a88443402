"""Reads a GGUF file's metadata as a transformers config, and knows what the file calls each parameter."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from lowbit.io import Weights

_REQUIRED = object()

_MODEL_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_GEMMA_LAYER_NAMES = _LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class Architecture:
    """What one file says of its model."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.name = weights, str(weights.metadata.get("general.architecture"))
        if self.name not in _FAMILIES:
            raise ValueError(
                f"{weights.path}: the architecture is {self.name!r}, but must be one of {', '.join(_FAMILIES)}. "
                "lowbit.load_gguf reads the tensors of any architecture."
            )
        self.is_gemma = self.name.startswith("gemma")

    def config(self) -> Any:
        from transformers import AutoConfig

        model_type, settings_of = _FAMILIES[self.name]
        return AutoConfig.for_model(model_type, **settings_of(self, _decoder(self)))

    def tensor_name(self, module: str, parameter: str = "weight") -> str:
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)
        if layer is None:
            return f"{_MODEL_NAMES[module]}.{parameter}"
        return f"blk.{layer[1]}.{(_GEMMA_LAYER_NAMES if self.is_gemma else _LAYER_NAMES)[layer[2]]}.{parameter}"

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        """The metadata under `<architecture>.<key>`, as a Python value."""
        value = self.weights.metadata.get(f"{self.name}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"{self.weights.path}: the metadata has no {self.name}.{key}.")
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else value

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        value = self.value(key, default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{self.weights.path}: {self.name}.{key} is {value!r}, but must be a positive integer.")
        return value

    def require(self, key: str, supported: Any) -> None:
        """Refuses a setting that the transformers model would ignore."""
        if (value := self.value(key, supported)) != supported:
            raise ValueError(f"{self.weights.path}: {self.name}.{key} is {value!r}, but only {supported} is supported.")


def _decoder(file: Architecture) -> dict[str, Any]:
    """What all the families share."""
    if "token_embd.weight" not in file.weights:
        raise ValueError(f"{file.weights.path}: tensor 'token_embd.weight' is missing.")
    width, heads = file.count("embedding_length"), file.count("attention.head_count")
    head_dim = file.count("attention.key_length", width // heads)
    file.require("rope.dimension_count", head_dim)
    file.require("attention.causal", True)
    tokens = {kind: file.weights.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in _SPECIAL_TOKENS}
    ids = {kind: int(token) for kind, token in tokens.items() if token is not None}
    ends = list(dict.fromkeys(ids[kind] for kind in ("eos", "eot", "eom") if kind in ids))
    return {
        "vocab_size": file.weights.entries["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": file.count("feed_forward_length"),
        "num_hidden_layers": file.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.value("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file),
        "attention_bias": "blk.0.attn_q.bias" in file.weights,
        "tie_word_embeddings": "output.weight" not in file.weights,
        "bos_token_id": ids.get("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": ids.get("padding"),
    }


def _rope(file: Architecture) -> dict[str, Any]:
    base = {"rope_theta": float(file.value("rope.freq_base", 10000))}
    factor = file.value("rope.scaling.factor", file.value("rope.scale_linear", None))
    kind = file.value("rope.scaling.type", "linear" if factor else "none")
    file.require("rope.scaling.attn_factor", 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"{file.weights.path}: the RoPE scaling is {kind!r}, but must be none, linear or yarn.")
    if kind == "none" or not factor:
        return base | {"rope_type": "default"}
    scaled = base | {"rope_type": kind, "factor": float(factor)}
    if kind == "linear":
        return scaled
    context = file.count("rope.scaling.original_context_length", file.count("context_length"))
    keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
    options = {name: value for name, key in keys.items() if (value := file.value(f"rope.scaling.yarn_{key}", None))}
    return scaled | {"original_max_position_embeddings": context} | options


def _llama(file: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    file.require("expert_count", 0)  # Mixtral's files call themselves llama
    return settings | {"mlp_bias": "blk.0.ffn_up.bias" in file.weights}


def _qwen(file: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    return settings


def _qwen3_moe(file: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        "num_experts": file.count("expert_count"),
        "num_experts_per_tok": file.count("expert_used_count"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "norm_topk_prob": bool(file.value("expert_weights_norm", True)),
    }


def _gemma2(file: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=46),
        "sliding_window": file.count("attention.sliding_window", 4096),
        "attn_logit_softcapping": file.value("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.value("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(file: Architecture, settings: dict[str, Any]) -> dict[str, Any]:
    window, pattern = file.value("attention.sliding_window", 0), file.value("attention.sliding_window_pattern", 6)
    if isinstance(pattern, int):  # every so many layers, one sees the whole context
        pattern = [not pattern or (layer + 1) % pattern for layer in range(settings["num_hidden_layers"])]
    local_rope = {"rope_type": "default", "rope_theta": float(file.value("rope.freq_base_swa", 10000))}
    return settings | {
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=62),
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": file.value("final_logit_softcapping", None) or None,
    }


def _query_scalar(settings: dict[str, Any], layers_of_27b: int) -> int:
    """No key holds this. Only the 27B models depart from the head size, and they are known by their depth."""
    if settings["num_hidden_layers"] == layers_of_27b:
        return settings["hidden_size"] // settings["num_attention_heads"]
    return settings["head_dim"]


_SPECIAL_TOKENS = ("bos", "eos", "eot", "eom", "padding")
# By GGUF's name: transformers' name, and what the family adds to the shared settings.
_FAMILIES: dict[str, tuple[str, Callable[[Architecture, dict[str, Any]], dict[str, Any]]]] = {
    "llama": ("llama", _llama),
    "qwen2": ("qwen2", _qwen),
    "qwen3": ("qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3_text", _gemma3),
}
