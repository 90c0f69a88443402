import copy
import pickle

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache

from lowbit import QuantizedTensor, nn


def state_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_a_file_gives_the_source_model(family, tiny, save, device, assert_same_logits):
    source = tiny(family)
    model = nn.from_gguf(save(source), device=device, attn_implementation="lowbit")
    assert_same_logits(model, source.dense)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | torch.nn.Embedding)]
    assert all(isinstance(layer.weight, QuantizedTensor) for layer in layers)
    assert state_bytes(model) <= 1.02 * sum(tensor.nbytes for tensor in source.tensors.values())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_text_agrees(family, cache, tiny, save, device, batch):
    source = tiny(family)
    model = nn.from_gguf(save(source), device=device, attn_implementation="lowbit")
    options = batch | {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**options, cache_implementation=cache, disable_compile=True)
    expected = source.dense.generate(**options)
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3moe"])
def test_a_dense_file_stays_dense_and_the_default_attention_keeps_the_cap(
    family, tiny, save, device, assert_same_logits
):
    source = tiny(family, packed=False)
    model = nn.from_gguf(save(source), device=device)
    assert_same_logits(model, source.dense)
    assert state_bytes(model) == state_bytes(source.dense)


@pytest.mark.parametrize("family", ["qwen2", "qwen3moe", "gemma2"])
def test_transformers_reads_the_same_weights_from_these_files(family, tiny, save):
    source = tiny(family)
    path = save(source)
    loaded = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, config=source.dense.config)
    torch.testing.assert_close(loaded.state_dict(), source.dense.cpu().state_dict())


def test_fused_experts_and_a_packed_router(tiny, save, device, assert_same_logits):
    source, q8_0 = tiny("qwen3moe"), gguf.GGMLQuantizationType.Q8_0
    block = source.dense.model.layers[0].mlp
    del source.tensors["blk.0.ffn_gate_exps.weight"], source.tensors["blk.0.ffn_up_exps.weight"]
    for name, parameter in (("ffn_gate_up_exps", block.experts.gate_up_proj), ("ffn_gate_inp", block.gate.weight)):
        data = gguf.quantize(parameter.detach().cpu().numpy(), q8_0)
        parameter.data.copy_(torch.from_numpy(gguf.dequantize(data, q8_0)))
        source.tensors[f"blk.0.{name}.weight"] = QuantizedTensor.from_ggml(data, "q8_0", parameter.shape)
    assert_same_logits(nn.from_gguf(save(source), device=device), source.dense)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_casts_and_copies_keep_ties_bytes_and_frequencies(family, tiny, save, device, batch, assert_same_logits):
    source = tiny(family)
    model = nn.from_gguf(save(source), device=device, attn_implementation="lowbit")
    kept = {name: tensor.clone() for name, tensor in model.named_buffers() if tensor.numel() and "scale" not in name}
    kept |= {name: array.clone() for name, array in model.named_parameters() if ".packed." in name}
    assert any("inv_freq" in name for name in kept)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        duplicate.load_state_dict(model.state_dict())
        duplicate.to(torch.bfloat16)
        assert (
            duplicate.lm_head.packed.data is duplicate.model.embed_tokens.packed.data is not model.lm_head.packed.data
        )
        torch.testing.assert_close(
            {name: duplicate.get_parameter_or_buffer(name) for name in kept}, kept, rtol=0, atol=0
        )
        assert duplicate(**batch).logits.dtype == torch.bfloat16
    assert_same_logits(model, source.dense)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_about_as_close_as_transformers_own(family, dtype, tiny, save, device, batch):
    source, ids = tiny(family), batch["input_ids"][:1]
    model = nn.from_gguf(save(source), device=device, dtype=dtype, attn_implementation="lowbit")
    with torch.no_grad():
        exact, ours, theirs = source.dense(ids).logits, model(ids).logits, source.dense.to(dtype)(ids).logits
    assert ours.dtype == dtype
    assert (ours - exact).abs().median() <= 2 * (theirs - exact).abs().median()


@pytest.mark.parametrize("family", ["gemma2", "qwen3moe"])
def test_a_model_compiles_as_one_graph(family, tiny, save, device, assert_same_logits):
    source = tiny(family)
    model = nn.from_gguf(save(source), device=device, attn_implementation="lowbit")
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    assert_same_logits(compiled, source.dense, use_cache=False)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
@torch.no_grad()
def test_decoding_in_a_cuda_graph(family, tiny, save, batch):
    source, ids = tiny(family), batch["input_ids"][:1]
    model = nn.from_gguf(save(source), device="cuda", attn_implementation="lowbit")
    expected, cache = source.dense(ids).logits, StaticCache(model.config, max_cache_len=16)
    model(ids[:, :5], past_key_values=cache)
    token = ids[:, 5:6].clone()
    model(token, past_key_values=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits
    for position in range(6, 10):
        token.copy_(ids[:, position])
        graph.replay()
        torch.testing.assert_close(logits[:, 0], expected[:, position], rtol=1e-4, atol=1e-4)


def test_packed_rows_are_cut_from_a_fused_qkv(tiny, save, device, assert_same_logits):
    source = tiny("llama")
    parts = [source.tensors.pop(f"blk.0.attn_{kind}.weight").arrays["data"] for kind in "qkv"]
    k = gguf.quantize(gguf.dequantize(parts[1], gguf.GGMLQuantizationType.Q4_0), gguf.GGMLQuantizationType.Q8_0)
    fused = QuantizedTensor.from_ggml(np.concatenate([parts[0], k, parts[2]]), "q8_0", (128, 64))
    apart = {f"blk.0.attn_{kind}.weight": data for kind, data in zip("qkv", (parts[0], k, parts[2]))}
    apart = {name: QuantizedTensor.from_ggml(data, "q8_0", (len(data), 64)) for name, data in apart.items()}
    models = [
        nn.from_gguf(save(source._replace(tensors=source.tensors | tensors)), device=device)
        for tensors in ({"blk.0.attn_qkv.weight": fused}, apart)
    ]
    assert_same_logits(*models)


def test_a_llama_may_have_biases_on_q_k_and_v_alone(tiny, save, device, assert_same_logits):
    source = tiny("llama")
    for index, layer in enumerate(source.dense.model.layers):
        layer.self_attn.o_proj.bias = None
        del source.tensors[f"blk.{index}.attn_output.bias"]
    assert_same_logits(nn.from_gguf(save(source), device=device), source.dense)
