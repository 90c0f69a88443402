"""`lowbit.nn.from_pretrained` gives the logits of the dense model that holds the same decoded weights."""

import fnmatch
import json
from functools import partial

import huggingface_hub
import numpy as np
import pytest
import torch
from checkpoint_writers import awq, compressed_tensors, gptq, mlx, save
from gguf_cases import tiny_tokenizer
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lowbit
import lowbit.nn
from lowbit.conformance.draw import Draw
from lowbit.conformance.packed import draw_weights
from lowbit.nn.models import named_layers

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": 0}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
IDS = torch.tensor([[5, 17, 3, 80, 44, 9]])

ACT_ORDER = partial(gptq, bits=4, group_size=32, desc_act=True)
FP8 = partial(compressed_tensors, format="float-quantized", type="float", strategy="block", block_structure=[32, 32])


def dense_folder(folder, model_type, **settings):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **settings)).save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def quantized(folder, model_type, writer, embedding=False, **settings):
    """Writes a checkpoint, and gives the dense model. Scales are float16 at most, so float32 decodes them exactly."""
    tensors, config = dense_folder(folder / "dense", model_type, **settings)
    stored, own = dict(tensors), {}
    for key, w in tensors.items():
        if w.ndim == 2 and (("layers" in key and ".gate." not in key) or (embedding and "embed" in key)):
            parts, own, tensors[key] = writer(stored.pop(key))
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    save(folder, stored, config | own)
    return AutoModelForCausalLM.from_pretrained(save(folder / "dense", tensors, config), dtype=torch.float32)


def assert_same_logits(model, dense, tolerance=1e-5):
    expected = dense(IDS).logits
    torch.testing.assert_close(model(IDS).logits, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def formats(model):
    return {layer.packed.format for layer in named_layers(model).values()}


def edit(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save(folder, tensors, json.loads((folder / "config.json").read_text()))


# GPTQ and AWQ round their decoded weights to float16, and we do not.
@pytest.mark.parametrize(
    ("model_type", "settings", "writer", "format", "tolerance"),
    [
        ("qwen2", {}, partial(awq, group_size=64), "uint4_g64", 5e-3),
        ("mixtral", EXPERTS, ACT_ORDER, "uint4_g32_actorder", 5e-3),
        ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64}, FP8, "fp8_32x32", 1e-5),
        ("gemma3_text", {"embedding": True}, partial(mlx, bits=4, group_size=64), "affine4_g64_f32", 1e-5),
    ],
)
def test_a_checkpoint_runs_packed_and_is_saved_and_read_again(
    tmp_path, model_type, settings, writer, format, tolerance
):
    dense = quantized(tmp_path, model_type, writer, **settings)
    model = lowbit.nn.from_pretrained(tmp_path)
    assert formats(model) == {format} and model.num_parameters() == dense.num_parameters()
    assert_same_logits(model, dense, tolerance)

    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(lowbit.nn.from_pretrained(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    saved = lowbit.load(tmp_path / "saved")
    assert not [name for name in saved if "packed" in name or name.endswith("_proj")]
    w, layer = saved["model.layers.0.self_attn.o_proj.weight"], model.model.layers[0].self_attn.o_proj
    assert torch.equal(torch.from_numpy(w.declaration.oracle(w)), layer.dequantize())


def test_the_fused_decoder_follows_act_order(tmp_path, device):
    dense = quantized(tmp_path, "llama", ACT_ORDER)
    model = lowbit.nn.from_pretrained(tmp_path, backend="triton", device=device)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert model.generate(IDS.to(device), **options).tolist() == dense.generate(IDS, **options).tolist()


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    tensors, config = dense_folder(tmp_path / "dense", "gpt_oss", **EXPERTS)
    stored = dict(tensors)
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, k, n = stored.pop(key).shape
        stored[f"{key}_blocks"] = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(120, 124, (count, n, k // 32), dtype=torch.uint8)
        tensors[key] = convert_moe_packed_tensors(stored[f"{key}_blocks"], stored[f"{key}_scales"], dtype=torch.float32)
        tensors[f"{key}_bias"].normal_()
    save(tmp_path, stored, config | {"quantization_config": {"quant_method": "mxfp4"}})
    model = lowbit.nn.from_pretrained(tmp_path)
    assert formats(model) == {"mxfp4"}
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(save(tmp_path / "dense", tensors, config)))


def test_mlx_stacks_its_experts(tmp_path):
    dense = quantized(tmp_path, "qwen3_moe", partial(mlx, bits=4, group_size=64), moe_intermediate_size=64, **EXPERTS)
    tensors = load_file(tmp_path / "model.safetensors")
    firsts = [key for key in tensors if ".experts.0." in key]
    stacks = {
        key.replace("experts.0", "switch_mlp"): torch.stack(
            [tensors[key.replace("experts.0", f"experts.{e}")] for e in range(3)]
        )
        for key in firsts
    }
    edit(tmp_path, {key: None for key in tensors if ".experts." in key} | stacks)
    assert_same_logits(lowbit.nn.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_bitsandbytes_checkpoints_load_too(tmp_path, model_type):
    pytest.importorskip("bitsandbytes")
    dense_folder(tmp_path / "dense", model_type)
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(tmp_path / "nf4")
    model = lowbit.nn.from_pretrained(tmp_path / "nf4")
    assert formats(model) == {"nf4"}
    assert_same_logits(model, theirs.dequantize(torch.float32))


def test_the_dtype_is_the_checkpoints_and_a_device_map_can_offload(tmp_path):
    dense = quantized(tmp_path, "llama", ACT_ORDER)
    model = lowbit.nn.from_pretrained(
        tmp_path, device_map="auto", max_memory={"cpu": 40_000}, offload_folder=tmp_path / "disk"
    )
    assert "disk" in model.hf_device_map.values()
    assert_same_logits(model, dense, 5e-3)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert lowbit.nn.from_pretrained(tmp_path)(IDS).logits.dtype == torch.bfloat16


O_PROJ = "model.layers.0.self_attn.o_proj"


def test_activation_scales_and_zero_biases_are_passed_over(tmp_path):
    dense = quantized(tmp_path, "mixtral", FP8, **EXPERTS)
    names = (
        f"{O_PROJ}.input_scale",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.block_sparse_moe.experts.1.w2.input_scale",
    )
    edit(tmp_path, dict.fromkeys(names, torch.ones(1)) | {f"{O_PROJ}.bias": torch.zeros(64)})
    assert_same_logits(lowbit.nn.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{O_PROJ}.bias": torch.ones(64)}, r"o_proj\.bias' has no place in a MixtralForCausalLM"),
        ({f"{O_PROJ}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale' has no place"),
        ({f"{O_PROJ}.weight_scale": None}, r"o_proj\.weight' is float8_e4m3fn, but no config and scales"),
        ({"model.norm.weight": None}, r"'model\.norm\.weight' is missing"),
        ({"model.norm.weight": torch.ones(3)}, r"has shape \[3\], but the config makes it \[64\]"),
        ({"model.layers.0.block_sparse_moe.experts.1.w2.weight": None}, "expert 1 is missing"),
        (
            {"model.layers.0.block_sparse_moe.experts.1.w2.weight_scale": torch.ones(1)},
            "are fp8_32x32 .* and fp8_tensor",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tmp_path, changes, message):
    quantized(tmp_path, "mixtral", FP8, **EXPERTS)
    edit(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        lowbit.nn.from_pretrained(tmp_path)


def test_only_the_files_that_are_needed_come_from_the_hub(tmp_path, monkeypatch, tiny):
    dense, llama, fetched = quantized(tmp_path, "llama", ACT_ORDER), tiny("llama"), []
    lowbit.save_gguf(tmp_path / "m[1].gguf", llama.tensors, llama.metadata)
    listing = ["config.json", "model.safetensors", "original/model.safetensors", "modeling.py", "m[1].gguf", "m1.gguf"]
    listing += [f"big-0000{part}-of-00002.gguf" for part in (1, 2)]

    def download(repository, revision, allow_patterns):
        patterns = [allow_patterns] if isinstance(allow_patterns, str) else allow_patterns
        fetched.append([name for name in listing if any(fnmatch.fnmatch(name, each) for each in patterns)])
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = lowbit.nn.from_pretrained("someone/model")
    assert_same_logits(model, dense, 5e-3)
    assert model.config.name_or_path == "someone/model"
    assert formats(lowbit.nn.from_pretrained("someone/model", gguf_file="m[1].gguf"))
    with pytest.raises(FileNotFoundError, match="someone/model: it has no file 'big-"):
        lowbit.nn.from_pretrained("someone/model", gguf_file=listing[-1])
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        lowbit.nn.from_pretrained("absent.gguf")
    assert len(lowbit.nn.load_tokenizer("someone/model", gguf_file="m[1].gguf")) == llama.dense.config.vocab_size
    assert fetched == [listing[:2], ["m[1].gguf"], listing[-2:], ["m[1].gguf"]]


def test_a_folder_of_adapters_is_named_as_such(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="It holds adapters"):
        lowbit.nn.from_pretrained(tmp_path)


def test_the_tokenizer_of_a_checkpoint_loads_from_the_same_path_as_its_model(tmp_path):
    quantized(tmp_path, "llama", ACT_ORDER)
    with pytest.raises(ValueError, match="holds no tokenizer"):
        lowbit.nn.load_tokenizer(tmp_path)
    saved = tiny_tokenizer("qwen3")
    saved.save_pretrained(tmp_path)
    for path in (tmp_path, str(tmp_path / "model.safetensors")):
        padded = lowbit.nn.load_tokenizer(path)(["the", "the 123"], padding=True).input_ids
        assert padded[1] == saved("the 123").input_ids
        assert padded[0] == [saved.pad_token_id] * (len(padded[1]) - 1) + saved("the").input_ids


def test_a_gguf_file_keeps_the_scale_of_an_nvfp4_matrix_apart(tmp_path, tiny):
    dense, tensors, metadata = tiny("qwen3moe")
    layer, scales = dense.cpu().model.layers[0], np.float32([0.5, 0.25, 2, 0.125])
    gates = layer.mlp.experts.gate_up_proj.data.chunk(2, dim=1)[0]
    for name, weight in {"blk.0.attn_q": layer.self_attn.q_proj.weight.data, "blk.0.ffn_gate_exps": gates}.items():
        w = draw_weights(Draw(0, "test", "nvfp4", 0), tuple(weight.shape), "model")
        own = np.resize(scales, weight.shape[:-2] or 1)
        tensors |= {f"{name}.weight": w, f"{name}.scale": own, f"{name}.input_scale": own}
        weight[:] = torch.from_numpy(w.declaration.oracle(w) * own[:, None, None]).view_as(weight)
    lowbit.save_gguf(tmp_path / "model.gguf", tensors, metadata)
    model = lowbit.nn.from_pretrained(tmp_path / "model.gguf")
    assert "nvfp4_global" in formats(model)
    assert_same_logits(model, dense)
