"""Tiny transformers models, and their GGUF files as llama.cpp's converter lays them out."""

import copy
import functools
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lowbit

SHARED = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "rms_norm_eps": 2.0**-10,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
SHARED_METADATA = {
    "embedding_length": 64,
    "feed_forward_length": 96,
    "block_count": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "context_length": 64,
    "attention.layer_norm_rms_epsilon": 2.0**-10,
    "rope.freq_base": 500.0,
}
TOKENIZER = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["<pad>", "ab", "xy", *map(chr, range(33, 126))],
    "token_type": [3] + [1] * 95,
    "merges": ["a b", "x y"],
    "bos_token_id": 0,
    "eos_token_id": 0,
    "padding_token_id": 0,
}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}

# By GGUF's name: transformers' name, its settings, and the metadata that says the same.
FAMILIES = {
    "llama": (
        "llama",
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "rope_parameters": ROPE | LLAMA3 | {"rope_type": "llama3"},
        },
        {},
    ),
    "qwen2": (
        "qwen2",
        {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": ROPE}, {"attention.key_length": 32}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
        | {"rope_parameters": ROPE},
        {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32},
    ),
    "gemma2": (
        "gemma2",
        {"sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
        | {"query_pre_attn_scalar": 16, "rope_parameters": ROPE},
        {"attention.sliding_window": 4, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": 4,
            "query_pre_attn_scalar": 16,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": ROPE | {"rope_type": "linear", "factor": 8.0},
                "sliding_attention": ROPE | {"rope_theta": 10000.0},
            },
        },
        {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2}
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
}


class Tiny(NamedTuple):
    """`dense` runs transformers' eager code on the values that `tensors` decode to."""

    dense: torch.nn.Module
    tensors: dict
    metadata: dict


@functools.cache
def build(family, packed):
    model_type, settings, metadata = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SHARED | settings))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, tensors = gguf.TensorNameMap(architecture, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().normal_(0, 0.15).numpy()
        if name.endswith("norm.weight") and not family.startswith("gemma"):
            values += 1
        if name.endswith("experts.gate_up_proj"):
            parts = {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), np.split(values, 2, 1))}
        else:
            parts = {name: values}
        for part, view in parts.items():
            part += "" if part.endswith((".weight", ".bias")) else ".weight"
            stored = names.get_name(part, try_suffixes=(".weight", ".bias"))
            tensors[stored] = convert(family, stored, view, packed)
    if family == "llama":
        frequencies = lowbit.rope_frequencies(16, 500.0)
        tensors["rope_freqs.weight"] = frequencies / model.model.rotary_emb.inv_freq.numpy()
    metadata = {f"{family}.{key}": value for key, value in (SHARED_METADATA | metadata).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in TOKENIZER.items()}
    return Tiny(model, tensors, metadata | {"general.architecture": family})


def convert(family, name, values, packed):
    """The file's tensor. `values` is rounded in place to what that decodes to."""
    stored, format = values.copy(), None
    if packed and values.ndim > 1 and "ffn_gate_inp" not in name:
        format = gguf.GGMLQuantizationType["Q4_0" if "ffn_up" in name or "attn_k" in name else "Q8_0"]
        stored = gguf.quantize(stored, format)
        values[...] = gguf.dequantize(stored, format)
    if family == "llama" and ("attn_q." in name or "attn_k." in name):
        stored = stored.reshape(-1, 2, 8, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
    if family.startswith("gemma") and name.endswith("norm.weight"):
        stored += 1
    return stored if format is None else lowbit.QuantizedTensor.from_ggml(stored, format.name, values.shape)


@pytest.fixture
def tiny(device):
    def make(family, packed=True):
        dense, tensors, metadata = build(family, packed)
        return Tiny(copy.deepcopy(dense).to(device), dict(tensors), dict(metadata))

    return make


@pytest.fixture
def save(tmp_path):
    def write(source):
        lowbit.save_gguf(tmp_path / "tiny.gguf", source.tensors, source.metadata)
        return tmp_path / "tiny.gguf"

    return write


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def batch(device):
    """Two rows longer than the sliding windows, the second padded on the left."""
    ids = torch.randint(1, SHARED["vocab_size"], (2, 10), generator=torch.Generator().manual_seed(1))
    ids[1, :3] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


@pytest.fixture
def assert_same_logits(batch):
    @torch.no_grad()
    def check(model, dense, **inputs):
        inputs = batch | inputs
        ours, expected = (each(**inputs).logits[batch["attention_mask"].bool()] for each in (model, dense))
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)

    return check
