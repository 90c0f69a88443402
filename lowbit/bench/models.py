"""What a user does with a whole packed model, beside transformers on the dense one.

Each model has a few layers of a well-known one's widths, and random weights.
"""

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator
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
FORMAT, PROMPT, NEW_TOKENS, BATCH, TRAINED_TOKENS = "q4_0", 700, 24, 5, 1500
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

Task = Callable[[Any], float]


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
        times = _common_times(models) | (_other_times(models) if name == CASES[0] else {})
        yield from (Row("models", task, name, each, format=format) for task, each in times.items())


def _common_times(models: dict[str, Any]) -> dict[str, dict[str, float]]:
    tasks: dict[str, Task] = {
        "prompt": lambda model: _generate_us(model, 1, PROMPT, 1),
        "generate, batch 1": _generate_us,
        f"generate, batch {BATCH}": lambda model: _generate_us(model, BATCH),
    }
    times = {task: {side: measure(model) for side, model in models.items()} for task, measure in tasks.items()}
    ids = prompt_of(models[OURS], 1, TRAINED_TOKENS)["input_ids"]
    steps = {side: training_step(model, ids) for side, model in models.items()}
    require_near("training", steps[OURS](), steps[DENSE](), TOLERANCE)
    return times | {"training": {side: wall_us(step, 1) for side, step in steps.items()}}


def _other_times(models: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Of what does not depend on the architecture."""
    packed, dense = models.values()
    exact_us, cache = _generate_us(dense), functools.partial(nn.PackedCache, dense.config)
    times = {
        "beam search": {side: _generate_us(model, num_beams=4) for side, model in models.items()},
        "generate with a PackedCache": {OURS: _generate_us(packed, cache=cache), DENSE: exact_us},
        "the same on the dense model": {OURS: _generate_us(dense, cache=cache), DENSE: exact_us},
    }
    with tempfile.TemporaryDirectory() as temporary:
        folders = {side: Path(temporary, side) for side in models}
        loaders = {OURS: nn.from_pretrained, DENSE: AutoModelForCausalLM.from_pretrained}
        saves = {side: functools.partial(model.save_pretrained, folders[side]) for side, model in models.items()}
        loads = {side: functools.partial(load, folders[side], device_map=DEVICE) for side, load in loaders.items()}
        for task, calls in {"save_pretrained": saves, "from_pretrained": loads}.items():
            times[task] = {side: wall_us(call, 1, rounds=1) for side, call in calls.items()}
    return times


def _generate_us(
    model: Any, batch: int = 1, length: int = 40, new_tokens: int = 0, cache: Any = lambda: None, **options: Any
) -> float:
    options |= prompt_of(model, batch, length) | {"max_new_tokens": new_tokens or NEW_TOKENS, "eos_token_id": None}
    return wall_us(lambda: model.generate(**options, past_key_values=cache()), 1)
