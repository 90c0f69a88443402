import copy
import gc
import pickle
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from lowbit import nn, ref


def with_decoded_weights(dense, packed):
    """`dense` runs its own code on what `dequantize_model` gives, which must be close to the weights that it had."""
    decoded = nn.dequantize_model(copy.deepcopy(packed))
    assert [type(module) for module in decoded.modules()] == [type(module) for module in dense.modules()]
    for name, values in decoded.state_dict().items():
        target = dense.state_dict()[name]
        assert (values - target).norm() <= 0.12 * target.norm()
    dense.load_state_dict(decoded.state_dict())
    return dense


def dense_matrices(model):
    return [
        name for name, parameter in model.named_parameters() if parameter.is_floating_point() and parameter.ndim > 1
    ]


def small(kind, device, auto=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | settings)
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(0, 0.15)
    return model.to(device)


def formats(model):
    return {name: layer.weight.format for name, layer in model.named_modules() if hasattr(layer, "packed")}


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "qwen3moe"])
def test_one_format_for_all(family, tiny, assert_same_logits):
    dense = tiny(family, packed=False).dense
    model = copy.deepcopy(dense)
    assert nn.quantize_model(model, "nf4", nested=True) is model
    assert_same_logits(model, with_decoded_weights(dense, model))
    assert all("mlp.gate." in name for name in dense_matrices(model))
    assert (model.lm_head.packed.data is model.model.embed_tokens.packed.data) == dense.config.tie_word_embeddings


def test_gpt2s_transposed_layers_are_packed_and_have_an_importance(device, batch, assert_same_logits):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=96, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    dense = GPT2LMHeadModel(config).eval().to(device)
    dense.transformer.h[0].mlp.c_fc.bias.data.normal_()
    importance = nn.collect_importance(dense, batch["input_ids"])
    assert importance["transformer.h.0.mlp.c_proj"].shape == (128,)

    model = nn.quantize_model(copy.deepcopy(dense), "q8_0")
    assert_same_logits(model, with_decoded_weights(dense, model))
    assert not dense_matrices(model)
    assert model.lm_head.packed.data is model.transformer.wte.packed.data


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
        ({"*.input_layernorm": "q8_0"}, {}, "matches no dense layer that can be packed"),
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


def test_a_layer_that_cannot_be_packed_is_named():
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 32))
    model = torch.nn.Sequential(torch.nn.Embedding(4, 32, max_norm=1.0), normed, torch.nn.Linear(32, 32))
    with pytest.raises(ValueError, match="0 cannot be packed: max_norm"):
        nn.quantize_model(model, "q8_0")
    with pytest.raises(ValueError, match="1 cannot be packed: its weight is not a plain Parameter"):
        nn.quantize_model(model, {"0": None, "*": "q8_0"})
    assert not formats(model)


MOE = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
# One model for each way of storing experts. Falcon's linear layers read their own weight, OLMo keeps no float
# parameter, and BERT's ties are patterns.
KINDS = {
    "mixtral": MOE,
    "gpt_oss": MOE | {"head_dim": 16},
    "nemotron_h": {"layers_block_type": ["moe"], "n_routed_experts": 4, "moe_intermediate_size": 32}
    | {"moe_shared_expert_intermediate_size": 32},
    "llama4_text": MOE | {"head_dim": 16, "intermediate_size_mlp": 32},
    "jetmoe": MOE | {"kv_channels": 16},
    "dbrx": {"d_model": 64, "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}}
    | {"ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}},
    "falcon": {},
    "olmo": {"intermediate_size": 32},
    "bert": {"intermediate_size": 32, "is_decoder": True},
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_is_packed_trained_through_and_saved(kind, device, batch, tmp_path):
    dense, ids = small(kind, device, **KINDS[kind]), batch["input_ids"][:1]
    model = nn.quantize_model(copy.deepcopy(dense), "q8_0")
    assert all("bias" in name or "router" in name or ".gate." in name for name in dense_matrices(model))
    model.save_pretrained(tmp_path)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert loaded.num_parameters() == dense.num_parameters()

    results = []
    for each in (with_decoded_weights(dense, model), model, loaded, pickle.loads(pickle.dumps(model))):
        x = dense.get_input_embeddings()(ids).detach().requires_grad_()
        logits = each(inputs_embeds=x, use_cache=False).logits
        results.append((logits, torch.autograd.grad(logits.square().mean(), x)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "jetmoe", "falcon"])
def test_a_state_with_what_version_1_left_dense_loads(kind, device):
    """It packed only the exact classes, and only Qwen3's experts."""
    dense, old = small(kind, device, **KINDS[kind]), small(kind, device, **KINDS[kind])
    exact = [name for name, module in old.named_modules() if type(module) in (torch.nn.Linear, torch.nn.Embedding)]
    state = nn.quantize_model(old, dict.fromkeys(exact, "q8_0")).state_dict()
    nn.quantize_model(dense, "q8_0").load_state_dict(state)
    torch.testing.assert_close(dense.state_dict(), state, rtol=0, atol=0)


@torch.no_grad()
def test_what_t5_keeps_in_float32_does_not_overflow(device, batch, tmp_path):
    """The `wo` layers give values beyond float16, as Flan-T5's do."""
    dense = small("t5", device, AutoModelForSeq2SeqLM, d_ff=64, d_kv=16, num_layers=1)
    for name, parameter in dense.named_parameters():
        parameter *= 1e5 if name.endswith("wo.weight") else 1
    inputs = {"input_ids": batch["input_ids"][:1], "decoder_input_ids": batch["input_ids"][:1]}
    expected = dense(**inputs).logits
    dense.save_pretrained(tmp_path / "dense")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "dense", dtype=torch.float16).to(device)
    nn.quantize_model(model, {"*.relative_attention_bias": None, "*": "q8_0"}).save_pretrained(tmp_path / "packed")
    for each in (model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "packed").to(device)):
        assert (each(**inputs).logits - expected).abs().max() < 0.1 * expected.abs().max()


def test_hooks_survive_packing_and_unpacking(tiny, batch):
    model, calls = tiny("gemma3").dense, []
    handle = model.model.embed_tokens.register_forward_hook(lambda *_: calls.append("embedding"))
    model.lm_head.register_forward_pre_hook(lambda *_: calls.append("head"))
    nn.quantize_model(model, "q8_0")(**batch)
    handle.remove()
    nn.dequantize_model(model)(**batch)
    assert calls == ["embedding", "head", "head"]


def test_checkpointing_set_up_before_packing_gives_the_dense_gradients(tiny, batch):
    dense, ids, gradients = tiny("qwen3moe").dense.train().requires_grad_(False), batch["input_ids"][:1], []
    dense.gradient_checkpointing_enable({"use_reentrant": True})
    dense.enable_input_require_grads()
    model = nn.quantize_model(copy.deepcopy(dense), "q8_0")
    for each in (model, with_decoded_weights(dense, model)):
        trained = each.model.layers[0].input_layernorm.weight.requires_grad_()
        each(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append(trained.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_deleting_a_model_frees_it_at_once(tiny):
    model = nn.quantize_model(tiny("llama").dense, "q8_0")
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.packed)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("format", "options"), [("q4_0", {}), ("nf4", {}), ("nf4", {"nested": True}), ("fp8_tensor", {})]
)
def test_a_matrix_that_is_packed_in_slabs_gets_the_same_bytes(format, options, monkeypatch):
    monkeypatch.setattr("lowbit.nn.quantizing.SLAB_WEIGHTS", 128)
    model = torch.nn.Sequential(torch.nn.Linear(96, 4))
    expected = ref.quantize(model[0].weight.detach(), format, **options).to("cpu")
    packed = nn.quantize_model(model, format, **options)[0].weight
    torch.testing.assert_close(dict(packed.arrays), dict(expected.arrays), rtol=0, atol=0)
