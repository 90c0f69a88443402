import copy

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from lowbit import nn, ref
from lowbit.nn.backends import kernels_for


def with_decoded_weights(dense, packed):
    for name, layer in packed.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding | nn.Experts):
            values = kernels_for(layer.packed.data, None).dequantize(layer.weight)
            parent, _, projection = name.rpartition(".")
            if isinstance(layer, nn.Experts):
                experts = dense.get_submodule(parent)
                gate, up = experts.gate_up_proj.data.chunk(2, dim=1)
                target = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data}[projection]
            else:
                module = dense.get_submodule(name)
                target = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            assert (values - target).norm() < 0.12 * target.norm()
            target.copy_(values)
    return dense


def formats(model):
    return {name: layer.weight.format for name, layer in model.named_modules() if hasattr(layer, "packed")}


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3moe"])
def test_one_format_for_all(family, tiny, assert_same_logits):
    dense = tiny(family, packed=False).dense
    model = copy.deepcopy(dense)
    assert nn.quantize_model(model, "nf4", nested=True) is model
    assert_same_logits(model, with_decoded_weights(dense, model))
    assert all(parameter.ndim == 1 or "mlp.gate." in name for name, parameter in model.named_parameters())
    assert (model.lm_head.packed is model.model.embed_tokens.packed) == dense.config.tie_word_embeddings


def test_gpt2s_transposed_layers_are_packed_and_have_an_importance(device, batch, assert_same_logits):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=96, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    dense = GPT2LMHeadModel(config).eval().to(device)
    dense.transformer.h[0].mlp.c_fc.bias.data.normal_()
    importance = nn.collect_importance(dense, batch["input_ids"])
    assert importance["transformer.h.0.mlp.c_proj"].shape == (128,)

    model = nn.quantize_model(copy.deepcopy(dense), "q8_0")
    assert_same_logits(model, with_decoded_weights(dense, model))
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    assert model.lm_head.packed is model.transformer.wte.packed


def test_a_transposed_layer_under_two_names_is_packed_once(device):
    model = nn.quantize_model(torch.nn.Sequential(*2 * [Conv1D(32, 32)]).to(device), "q8_0")
    assert model[0].packed is model[1].packed


@torch.no_grad()
def test_torchs_own_encoder_runs_in_eval_mode(device):
    torch.manual_seed(0)
    dense = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1)
    model = nn.quantize_model(copy.deepcopy(dense.eval().to(device)), "q8_0")
    x, padding = torch.randn(1, 3, 32, device=device), torch.tensor([[False, False, True]], device=device)
    dense.use_nested_tensor = False
    ours, expected = (each(x, src_key_padding_mask=padding) for each in (model, with_decoded_weights(dense, model)))
    torch.testing.assert_close(ours, expected)


def test_the_first_matching_name_chooses_a_layers_format(tiny):
    model = tiny("llama").dense
    nn.quantize_model(model, {"*.0.mlp.up_proj": None, "*.down_proj": "Q8_0", "*.0.mlp.*": "nf4"}, block_size=32)
    assert formats(model) == {
        "model.layers.0.mlp.gate_proj": "nf4",
        "model.layers.0.mlp.down_proj": "q8_0",
        "model.layers.1.mlp.down_proj": "q8_0",
    }
    assert model.model.layers[0].mlp.gate_proj.weight.block_size == 32


def test_importance_reaches_the_quantiser(device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 4)).to(device)
    weight, importance = model[0].weight, torch.rand(64) ** 8
    nn.quantize_model(model, "iq4_nl", importance={"0": importance})
    weighted, plain = (ref.quantize(weight, "iq4_nl", importance=each).to(device) for each in (importance, None))
    assert torch.equal(model[0].packed.data, weighted.arrays["data"])
    assert not torch.equal(model[0].packed.data, plain.arrays["data"])


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ({"*.q_proj": "q8_0", "*.down_proj": "q4_k"}, {}, r"at model.layers.0.mlp.experts.down_proj: .* 256-weight"),
        ({"*.q_proj": "q8_0", "*.qproj": "q8_0"}, {}, "matches no dense layer"),
        ({"*.down_proj": "q8_0"}, {}, "all packed or all dense"),
        ("q9_0", {}, "format is 'q9_0'"),
        ("q8_0", {"nested": True}, "which no layer gets"),
        ("q8_0", {"importance": {"head": torch.ones(64)}}, "importance names 'head'"),
        ("q8_0", {"importance": torch.ones(64)}, "must map layer names to vectors"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(format, options, message, tiny):
    model = tiny("qwen3moe").dense
    with pytest.raises((TypeError, ValueError), match=message):
        nn.quantize_model(model, format, **options)
    assert not formats(model)
