"""peft's adapters on a packed model, beside the same adapters on the dense one."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from lowbit import nn

TRAIN = Path(__file__).with_name("train_qlora.py")


def with_lora(model, **options):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": "all-linear"} | options))
    for name, parameter in sorted(trained(tuned).items()):
        if "lora_" in name:  # from zero, an adapter would change nothing
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter)
    return tuned.eval()


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("qwen3moe", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_lora_has_the_dense_gradients_and_is_saved_and_merged(
    family, options, tiny, save, device, batch, tmp_path, assert_same_logits
):
    source, ids = tiny(family), batch["input_ids"][:1]
    ours, dense = with_lora(nn.from_gguf(save(source), device=device), **options), with_lora(source.dense, **options)
    dense.load_state_dict(trained(ours), strict=False)
    for model in (ours, dense):
        model(ids, labels=ids).loss.backward()
    gradients = [{name: parameter.grad for name, parameter in trained(model).items()} for model in (ours, dense)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    ours.save_pretrained(tmp_path / "adapter")
    for safe_merge in (False, True):
        loaded = peft.PeftModel.from_pretrained(nn.from_gguf(save(source), device=device), tmp_path / "adapter")
        assert_same_logits(loaded, dense)
        loaded.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path / "merged")
        assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device), dense)


def test_all_linear_on_a_mixture_of_experts(tiny, save, device, batch, assert_same_logits):
    tuned, ids = with_lora(nn.from_gguf(save(tiny("qwen3moe")), device=device)), batch["input_ids"][:1]
    tuned(ids, labels=ids).loss.backward()
    assert len(trained(tuned)) >= 2 * 4 * 2
    assert all(parameter.grad.any() for parameter in trained(tuned).values())
    assert_same_logits(copy.deepcopy(tuned).merge_and_unload(), tuned)


def test_merging_into_gpt2s_transposed_layers(device, tmp_path, assert_same_logits):
    config = GPT2Config(vocab_size=96, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = nn.quantize_model(GPT2LMHeadModel(config).eval().to(device), "q8_0")
    base, tuned = copy.deepcopy(model), with_lora(model)
    expected = copy.deepcopy(tuned)
    tuned.merge_adapter()
    with tuned.disable_adapter():  # which unmerges
        assert_same_logits(tuned, base)
    merged = tuned.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(device), expected)
    assert_same_logits(nn.dequantize_model(copy.deepcopy(merged)), expected)
    assert isinstance(nn.quantize_model(merged, "q8_0").transformer.h[0].mlp.c_fc, nn.Linear)


def test_a_head_that_is_made_dense_can_be_trained_in_full(tiny, save, device, batch):
    model, ids = nn.from_gguf(save(tiny("qwen2")), device=device), batch["input_ids"][:1]
    nn.dequantize_model(model.lm_head)
    with_lora(model, modules_to_save=["lm_head"])(ids, labels=ids).loss.backward()
    assert model.lm_head.modules_to_save["default"].weight.grad.any()


def test_preparing_for_training_turns_checkpointing_on_and_keeps_the_scales(tiny):
    model = nn.quantize_model(tiny("llama").dense.bfloat16(), "nf4")
    before = copy.deepcopy(model.state_dict())
    assert peft.prepare_model_for_kbit_training(model).is_gradient_checkpointing
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture
def folder(tiny, tmp_path):
    nn.quantize_model(tiny("qwen3moe").dense, "nf4").save_pretrained(tmp_path)
    return tmp_path


def test_qlora_under_trainer_is_the_same_in_two_processes(folder):
    losses, alone = runpy.run_path(str(TRAIN))["train"](folder, batch_size=4, use_cpu=True)
    assert losses[-1] < losses[0]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", TRAIN, folder], check=True, timeout=300)
    for rank in range(2):
        torch.testing.assert_close(torch.load(folder / f"rank{rank}.pt"), alone, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_qlora_on_the_gpu_follows_the_cpu(folder):
    train = runpy.run_path(str(TRAIN))["train"]
    expected, _ = train(folder, batch_size=4, use_cpu=True)
    losses, _ = train(folder, batch_size=4, bf16=True)
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(expected, rel=0.02)
