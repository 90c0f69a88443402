"""What transformers and accelerate do with a model."""

import copy
import json
import pickle
import subprocess
import sys

import accelerate
import numpy as np
import pytest
import safetensors.torch
import torch
from gguf_cases import tiny_model, tiny_tokenizer
from transformers import AutoModel, AutoModelForCausalLM

from lowbit import nn


def is_tied(model):
    return model.lm_head.packed.data is model.model.embed_tokens.packed.data


def devices(layer):
    return {array.device.type for array in layer.weight.arrays.values()}


@pytest.mark.parametrize("family", ["llama", "qwen3moe", "gemma3"])
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_a_saved_model_comes_back_packed(family, shard, tiny, save, device, tmp_path, assert_same_logits):
    source = tiny(family)
    model = nn.from_gguf(save(source), device=device)
    model.save_pretrained(tmp_path / "saved", max_shard_size=shard)
    assert (tmp_path / "saved" / "model.safetensors.index.json").exists() == (shard == "20KB")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.to(device).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert is_tied(loaded) == source.dense.config.tie_word_embeddings
    assert_same_logits(loaded, source.dense)


def test_the_patterns_that_each_key_is_matched_against_do_not_grow_with_the_layers(tiny, tmp_path):
    nn.quantize_model(tiny("llama").dense.cpu(), "q8_0").save_pretrained(tmp_path)
    patterns = AutoModelForCausalLM.from_pretrained(tmp_path)._keys_to_ignore_on_load_unexpected
    assert sum("up_proj" in pattern for pattern in patterns) == 1


def test_a_folder_loads_in_another_dtype_and_without_its_head(tiny, tmp_path):
    model = nn.quantize_model(tiny("llama").dense.cpu(), "nf4", nested=True)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.dtype == loaded(torch.tensor([[1]])).logits.dtype == torch.bfloat16
    assert loaded.half().dtype == torch.float16
    for body in (loaded.model, AutoModel.from_pretrained(tmp_path)):
        torch.testing.assert_close(body.embed_tokens.weight.arrays, model.lm_head.weight.arrays, rtol=0, atol=0)


def test_a_model_that_was_packed_only_in_part_is_saved(tiny, device, tmp_path, assert_same_logits):
    model = tiny("llama").dense
    nn.quantize_model(model.model.layers[0], "q4_0")
    model.model.layers[1].mlp.up_proj = nn.Linear(model.model.layers[0].mlp.up_proj.packed)
    model.save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(device), model)


def test_a_folders_weights_load_as_a_state_dict(tiny, tmp_path):
    """Trainer resumes this way."""
    model = nn.quantize_model(tiny("gemma3").dense, "q8_0")
    model.save_pretrained(tmp_path)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    assert is_tied(model)


@pytest.mark.parametrize("head", [None, "q4_0"])
def test_a_head_packed_apart_from_its_embedding_stays_apart(head, tiny, device, tmp_path, assert_same_logits):
    model = nn.quantize_model(tiny("llama", packed=False).dense, {"lm_head": head, "*": "nf4"})
    expected = copy.deepcopy(model)
    model.save_pretrained(tmp_path)
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path).to(device)):
        each.tie_weights()
        nn.dequantize_model(each).tie_weights()
        assert_same_logits(each, expected)


def test_a_heads_bias_from_a_gguf_file_is_saved(tiny, save, device, tmp_path, assert_same_logits):
    source = tiny("qwen2")
    source.tensors["output.bias"] = np.linspace(-1, 1, 96, dtype=np.float32)
    model = nn.from_gguf(save(source), device=device)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device), model)


def test_without_lowbit_a_folder_does_not_load(tiny, tmp_path):
    nn.quantize_model(tiny("llama").dense, "q8_0").save_pretrained(tmp_path / "all")
    nn.quantize_model(tiny("qwen3moe").dense, {"*.experts.*": "q8_0"}).save_pretrained(tmp_path / "experts")
    code = """
import sys, transformers
for folder in sys.argv[1:]:
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError as error:
        print("mismatched" in str(error))
"""
    command = [sys.executable, "-c", code, tmp_path / "all", tmp_path / "experts"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["True", "True"]


def test_a_folder_of_version_1_stays_loadable(tiny, tmp_path):
    """This is what users have saved, so it must never change."""
    dense = tiny("llama").dense.cpu()
    dense.config.quantization_config = {
        "quant_method": "lowbit",
        "version": 1,
        "tied": {"lm_head": "model.embed_tokens"},
    }
    dense.config.save_pretrained(tmp_path)
    description = b'{"version": 2, "format": "q8_0", "shape": [96, 64], "block_size": 32, "nested_block_size": null, '
    state = dense.state_dict()
    for name in ("model.embed_tokens", "lm_head"):
        state[f"{name}.weight"] = torch.empty(0)
        state[f"{name}.packed._extra_state"] = torch.tensor(list(description + b'"float_dtypes": {}}')).byte()
    state["model.embed_tokens.packed.data"] = torch.tensor([0x00, 0x38, *range(32)]).byte().repeat(96, 2)  # times 0.5
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head(torch.ones(64)).tolist() == [sum(range(32))] * 96


@pytest.mark.parametrize(
    ("in_config", "in_state", "message"),
    [
        ({"quantization_config": {"quant_method": "lowbit", "version": 2}}, {}, "version 2 of lowbit's format"),
        ({"vocab_size": 97}, {}, r"embed_tokens holds weights of \[\[96, 64\]\], but the config"),
        ({}, {"lm_head.packed._extra_state": None}, "lm_head.packed._extra_state is missing"),
        ({}, {"lm_head.packed.absmax": None}, "at lm_head"),
        ({}, {"lm_head.packed.absmax": torch.ones(96).half()}, "at lm_head"),
        ({}, {"lm_head.packed.data": torch.ones(5).byte()}, "at lm_head"),
    ],
)
def test_a_damaged_or_later_folder_is_refused(in_config, in_state, message, tiny, tmp_path):
    nn.quantize_model(tiny("qwen2").dense, "nf4").save_pretrained(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | in_config))
    state = safetensors.torch.load(weights.read_bytes()) | in_state
    safetensors.torch.save_file({key: value for key, value in state.items() if value is not None}, weights)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3moe", "gemma3"])
def test_dequantize_model_gives_the_dense_model_back(family, tiny, save, device, tmp_path):
    source = tiny(family)
    model = nn.dequantize_model(nn.from_gguf(save(source), device=device))
    assert b"lowbit.nn" not in pickle.dumps(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == source.dense.config.tie_word_embeddings
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved" / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)
    torch.testing.assert_close(loaded.state_dict(), source.dense.state_dict())


def test_tie_weights_ties_packed_weights(tiny, save, device, assert_same_logits):
    source = tiny("llama")
    model = nn.from_gguf(save(source), device=device)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert not is_tied(model)
    model.tie_weights()
    assert is_tied(model)
    assert_same_logits(model, source.dense)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3"])
@pytest.mark.parametrize("mean_resizing", [False, True])
def test_resizing_the_vocabulary(family, mean_resizing, tiny, save, device, batch, tmp_path):
    source, ids = tiny(family), batch["input_ids"][:1]
    model = nn.from_gguf(save(source), device=device)
    assert isinstance(model.resize_token_embeddings(96), nn.Embedding)
    model.resize_token_embeddings(100, mean_resizing=mean_resizing)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == source.dense.config.tie_word_embeddings
    model.save_pretrained(tmp_path / "saved")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(device)(ids).logits
    assert logits.shape[-1] == 100
    torch.testing.assert_close(logits[..., :96], source.dense(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_num_parameters_counts_weights(family, tiny):
    dense = tiny(family).dense
    model = nn.quantize_model(copy.deepcopy(dense), "nf4").requires_grad_(True)
    assert model.num_parameters() == dense.num_parameters()
    assert model.model.num_parameters(exclude_embeddings=True) == dense.model.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_offloading_moves_every_packed_array(family, where, tiny, device, tmp_path, assert_same_logits):
    model = nn.quantize_model(tiny(family).dense, "nf4")
    expected = copy.deepcopy(model)
    if where == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    assert_same_logits(model, expected)
    assert {parameter.device.type for parameter in model.parameters()} == devices(model.lm_head) == {"meta"}
    with pytest.raises(ValueError, match="offloaded"):
        nn.dequantize_model(model)


@pytest.fixture(params=["cpu", pytest.param(0, marks=pytest.mark.gpu)])
def main(request):
    return request.param


@pytest.mark.parametrize("family", ["gemma3", "qwen3moe"])
@pytest.mark.parametrize("ends", ["main", "disk"])
def test_a_device_map(family, ends, main, tiny, save, tmp_path, assert_same_logits):
    source, ends = tiny(family), main if ends == "main" else ends
    places = {"model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": main, "model.rotary_emb": main}
    options = {"device_map": places | {"model.embed_tokens": ends, "lm_head": ends}, "offload_folder": tmp_path / "off"}
    model = nn.from_gguf(save(source), **options)
    model.save_pretrained(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options)):
        assert_same_logits(each, source.dense)
        first, second = (devices(layer.self_attn.q_proj) for layer in each.model.layers)
        assert (first, second) == ({"cpu" if main == "cpu" else "meta"}, {"meta"})
    assert is_tied(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")) == (family == "gemma3")


@pytest.mark.parametrize("case", ["gpt-oss", "gemma4, experts", "qwen35"])
def test_a_module_with_parameters_and_children_goes_to_the_disk(case, tmp_path, assert_same_logits):
    path, model = tmp_path / "model.gguf", nn.quantize_model(tiny_model(case), "q8_0")
    nn.to_gguf(model, path, tokenizer=tiny_tokenizer(case))
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children()} | {"lm_head": "cpu"}
    offloaded = nn.from_gguf(path, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "off")
    assert all(parameter.is_meta for parameter in offloaded.model.layers.parameters())
    assert_same_logits(offloaded, nn.from_gguf(path))


def test_an_automatic_device_map_goes_by_the_packed_size(main, tiny, save, tmp_path, assert_same_logits):
    source = tiny("qwen2")
    whole = nn.from_gguf(save(source))
    whole.save_pretrained(tmp_path / "saved")
    size, options = whole.get_memory_footprint(), {"device_map": "auto", "offload_folder": tmp_path / "off"}
    for load, path in ((nn.from_gguf, save(source)), (AutoModelForCausalLM.from_pretrained, tmp_path / "saved")):
        assert not any(p.is_meta for p in load(path, max_memory={main: 2 * size}, **options).parameters())
        model = load(path, max_memory={main: size * 3 // 4}, **options)
        assert set(model.hf_device_map.values()) == {main, "disk"}
        assert_same_logits(model, source.dense)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": {"": "disk"}}, "pass offload_folder"),
        ({"device_map": {"model": "cpu"}}, "no device for lm_head"),
        ({"max_memory": {"cpu": 1}}, "max_memory is for a device_map"),
    ],
)
def test_a_bad_device_map(options, message, tiny, save):
    with pytest.raises(ValueError, match=message):
        nn.from_gguf(save(tiny("qwen2")), **options)
