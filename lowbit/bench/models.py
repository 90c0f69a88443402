"""What a user does with a whole packed model, beside transformers on the dense one.

Each model has a few layers of a well-known one's widths, and random weights.
"""

import copy
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lowbit import nn
from lowbit.bench.decode import prompt_of
from lowbit.bench.results import OURS, Options, Row
from lowbit.bench.timing import require_near, wall_us
from lowbit.bench.training import TOLERANCE, training_step

DEVICE = "cuda"
FORMAT, SHORT_PROMPT, TOKENS, NEW_TOKENS = "q4_0", 40, 1500, 24
DENSE = "dense"
SHARED: dict[str, Any] = {"num_hidden_layers": 4, "vocab_size": 32000, "pad_token_id": 0}

# By transformers' name, the changes to its default configuration.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "mistral": {},
    "phi3": {},
    "gemma3_text": {},
    "gemma4_text": {"vocab_size_per_layer_input": 32000, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_moe": {"num_hidden_layers": 2},
    "qwen3_5_text": {},
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},
    "deepseek_v2": {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_experts_per_tok": 6}
    | {"hidden_size": 2048, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1},
}
CASES = list(ARCHITECTURES)

Times = Iterator[tuple[str, dict[str, float]]]


def run(options: Options) -> Iterator[Row]:
    for name in options.groups or CASES:
        with torch.device(DEVICE):
            config = AutoConfig.for_model(name, **SHARED | ARCHITECTURES[name])
            packed = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for key, parameter in packed.named_parameters():
            if key.endswith("q_norm.weight"):  # Gemma 4 does not scale its logits, and random ones would be chaotic
                parameter.data /= 16
        format = (options.formats or [FORMAT])[0]
        nn.quantize_model(packed, dict.fromkeys(("*embed_tokens", "*_proj", "lm_head"), format))
        models = {OURS: packed, DENSE: nn.dequantize_model(copy.deepcopy(packed))}
        times = itertools.chain(_common_times(models), _other_times(models) if name == CASES[0] else ())
        yield from (Row("models", task, name, each, format=format) for task, each in times)


def _common_times(models: dict[str, Any]) -> Times:
    yield "prompt", {side: _generate_us(model, TOKENS, 1) for side, model in models.items()}
    yield "generate", {side: _generate_us(model, SHORT_PROMPT, NEW_TOKENS) for side, model in models.items()}
    ids = prompt_of(models[OURS], 1, TOKENS)["input_ids"]
    steps = {side: training_step(model, ids) for side, model in models.items()}
    require_near("training", steps[OURS](), steps[DENSE](), TOLERANCE)
    yield "training", {side: wall_us(step, 1) for side, step in steps.items()}


def _other_times(models: dict[str, Any]) -> Times:
    """Of what does not depend on the architecture."""
    generate_us = functools.partial(_generate_us, length=SHORT_PROMPT, new_tokens=NEW_TOKENS)
    yield "beam search", {side: generate_us(model, num_beams=4) for side, model in models.items()}
    exact_us = generate_us(models[DENSE])
    for task, side in {"generate with a PackedCache": OURS, "the dense model with a PackedCache": DENSE}.items():
        yield task, {OURS: generate_us(models[side], packs_cache=True), DENSE: exact_us}
    with tempfile.TemporaryDirectory() as temporary:
        folders = {side: Path(temporary, side) for side in models}
        loaders = {OURS: nn.from_pretrained, DENSE: AutoModelForCausalLM.from_pretrained}
        saves = {side: functools.partial(model.save_pretrained, folders[side]) for side, model in models.items()}
        loads = {side: functools.partial(load, folders[side], device_map=DEVICE) for side, load in loaders.items()}
        for task, calls in {"save_pretrained": saves, "from_pretrained": loads}.items():
            yield task, {side: wall_us(call, 1, rounds=1) for side, call in calls.items()}


def _generate_us(model: Any, length: int, new_tokens: int, packs_cache: bool = False, **options: Any) -> float:
    options |= prompt_of(model, 1, length) | {"max_new_tokens": new_tokens, "eos_token_id": None}

    def generate() -> Any:
        return model.generate(**options, **{"past_key_values": nn.PackedCache(model.config)} if packs_cache else {})

    return wall_us(generate, 1, rounds=2)
