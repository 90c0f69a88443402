"""The decode suite, on a tiny made-up model and stand-ins for llama.cpp's programs."""

import dataclasses
import json

import pytest
import torch

from lowbit import nn
from lowbit.bench import decode, long_context, peer_llama_cpp
from lowbit.bench.made_up_models import MODELS, Shapes, gets_six_bits, write_model
from lowbit.bench.results import Options, WrongResult

TINY = Shapes("llama", 1, 256, 256, 2, 2, 128, 256, True)


@pytest.fixture(autouse=True)
def short(monkeypatch, device):
    for name, value in {"DEVICE": device, "PROMPT": 3, "NEW_TOKENS": 2, "CHECKED_STEPS": 2, "ROUNDS": 1}.items():
        monkeypatch.setattr(decode, name, value)
    monkeypatch.setitem(MODELS, "tiny", TINY)


def programs(folder, *scripts):
    for name, script in zip(peer_llama_cpp.PROGRAMS, scripts):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return folder


def printing(*results):
    return "\n".join(["echo loading", *(f"echo '{json.dumps(result)}'" for result in results)])


def test_each_case_stands_beside_llama_cpps_fastest_run(tmp_path):
    alone = printing({"n_prompt": 129, "samples_ns": [9000, 8000]})
    batched = printing({"pl": 2, "t_tg": 0.5}, {"pl": 2, "t_tg": 0.25})
    options = Options(rows=[1, 2, 129], models=["tiny"], llama_cpp=programs(tmp_path, alone, batched))
    assert {row.group: row.device_us.get("llama.cpp") for row in decode.run(options)} == {
        "step, batch 1": 4,
        "step, batch 2": 125_000,
        "step, batch 1, sampling": None,
        "prompt of 129": 8,
    }


def test_a_long_context_stands_beside_llama_cpp_with_the_same_cache(tmp_path, device, monkeypatch):
    for name, value in {"DEVICE": device, "BATCH": 2, "PROMPT": 1, "NEW_TOKENS": 2, "ROUNDS": 1}.items():
        monkeypatch.setattr(long_context, name, value)
    folder = programs(tmp_path, "", f'echo "$@" >{tmp_path}/arguments\n{printing({"t_tg": 0.5})}')
    [row] = long_context.run(Options(groups=["q8_0 keys, q4_0 values"], models=["tiny"], llama_cpp=folder))
    assert row.device_us["llama.cpp"] == 250_000
    assert "-ctk q8_0 -ctv q4_0 -no-kvu" in (tmp_path / "arguments").read_text()


def test_a_program_that_fails_is_named(tmp_path):
    with pytest.raises(WrongResult, match="llama-bench ended with status 3: no memory"):
        peer_llama_cpp.prefill_us(programs(tmp_path, "echo no memory >&2; exit 3"), tmp_path / "a.gguf", [512])


def test_wrong_logits_are_not_timed(tmp_path, device, monkeypatch):
    write_model(tmp_path / "tiny.gguf", TINY, device)
    model = nn.from_gguf(tmp_path / "tiny.gguf", device=device, dtype=torch.bfloat16)
    generate = type(model).generate

    def slightly_off(*arguments, **options):
        result = generate(*arguments, **options)
        result.logits = tuple(1.1 * logits for logits in result.logits)
        return result

    monkeypatch.setattr(type(model), "generate", slightly_off)
    with pytest.raises(WrongResult, match="logits are off by"):
        decode._check(model)


def test_half_the_layers_of_q4_k_m_get_six_bits():
    chosen = [layer for layer in range(32) if gets_six_bits(layer, 32)]
    assert chosen == [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]


def test_a_made_up_gpt_oss_loads_with_its_published_formats(tmp_path, device):
    shapes = dataclasses.replace(MODELS["gpt-oss-20b"], layers=2, width=64, heads=8, vocabulary=64, hidden=32)
    write_model(
        tmp_path / "a.gguf", dataclasses.replace(shapes, keys=shapes.keys | {"expert_feed_forward_length": 32}), device
    )
    layer = nn.from_gguf(tmp_path / "a.gguf", device=device).model.layers[0]
    assert (layer.mlp.experts.down_proj.weight.format, layer.self_attn.o_proj.weight.format) == ("mxfp4", "q8_0")
