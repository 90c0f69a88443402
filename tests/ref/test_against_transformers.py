"""The RoPE, router and attention references beside the model code that they stand for."""

import numpy as np
import pytest
import torch

import lowbit
from lowbit import ref

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    """For two float32 evaluations of values near 1."""
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def gemma_layer(version, **settings):
    """An attention layer with a window of 5, and its rotary embedding."""
    from transformers.models.gemma2 import modeling_gemma2 as gemma2
    from transformers.models.gemma3 import modeling_gemma3 as gemma3

    config_type, layer_type, rotary_type = {
        2: (transformers.Gemma2Config, gemma2.Gemma2Attention, gemma2.Gemma2RotaryEmbedding),
        3: (transformers.Gemma3TextConfig, gemma3.Gemma3Attention, gemma3.Gemma3RotaryEmbedding),
    }[version]
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
    config = config_type(**sizes, query_pre_attn_scalar=9, attn_implementation="eager", **settings)
    layer = layer_type(config, layer_idx=0).eval()
    for name, parameter in layer.named_parameters():
        parameter.normal_(std=0.05 if "o_proj" in name else 0.3)
    return layer, rotary_type(config)


@pytest.mark.parametrize(("version", "soft_cap"), [(2, 3.0), (3, None)])
def test_a_gemma_attention_layer(version, soft_cap):
    layer, rotary = gemma_layer(version, attn_logit_softcapping=soft_cap)
    hidden, positions = torch.randn(2, 12, 48), torch.arange(12)
    distance = positions[:, None] - positions
    mask = torch.where((distance >= 0) & (distance < 5), 0, -torch.inf)
    layer_type = ["sliding_attention"] if version == 3 else []
    expected, _ = layer(hidden, rotary(hidden, positions[None], *layer_type), mask)

    q, k, v = (linear(hidden).view(2, 12, -1, 16).numpy() for linear in (layer.q_proj, layer.k_proj, layer.v_proj))
    q_norm, k_norm = (layer.q_norm.weight.numpy(), layer.k_norm.weight.numpy()) if version == 3 else (None, None)
    rope = positions.numpy(), lowbit.rope_frequencies(16, 10_000)
    q = ref.rmsnorm_rope(q, q_norm, *rope, weight_offset=1, scale=9**-0.5)
    k = ref.rmsnorm_rope(k, k_norm, *rope, weight_offset=1)
    out = ref.attention(q, k, v, first=positions.numpy() - 4, scale=1, soft_cap=soft_cap)
    assert_close(layer.o_proj(torch.tensor(np.array(out)).flatten(2)), expected)


def test_partial_rotation_is_gpt_neoxs():
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding, apply_rotary_pos_emb

    rotary = GPTNeoXRotaryEmbedding(transformers.GPTNeoXConfig(hidden_size=128, num_attention_heads=4))
    x, positions = torch.randn(2, 7, 4, 32), torch.randint(100_000, (2, 7))
    expected, _ = apply_rotary_pos_emb(x, x, *rotary(x, positions), unsqueeze_dim=2)
    assert len(rotary.inv_freq) == 4
    assert_close(ref.rmsnorm_rope(x.numpy(), None, positions.numpy(), rotary.inv_freq.numpy()), expected)


def test_tail_rope_is_deepseek_v2s():
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2RotaryEmbedding, apply_rotary_emb

    rotary = DeepseekV2RotaryEmbedding(transformers.DeepseekV2Config(qk_rope_head_dim=64))
    x, positions = torch.randn(2, 7, 3, 192), torch.randint(5_000_000, (2, 7))
    tail = x[..., 128:].transpose(1, 2)
    rotated, _ = apply_rotary_emb(tail, tail, rotary(x, positions))
    actual = ref.tail_rope(x.numpy(), positions.numpy(), rotary.inv_freq.numpy())
    assert_close(actual, torch.cat([x[..., :128], rotated.transpose(1, 2)], dim=-1))


@pytest.mark.parametrize("inverse", [False, True])
def test_tail_rope_is_deepseek_v4s(inverse):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    rotary = v4.DeepseekV4RotaryEmbedding(transformers.DeepseekV4Config())
    x, positions = torch.randn(2, 7, 3, 512), torch.randint(5_000_000, (2, 7))
    cos, sin = rotary(x, positions, "main")
    expected = v4.apply_rotary_pos_emb(x, cos, -sin if inverse else sin, unsqueeze_dim=2)
    assert_close(ref.tail_rope(x.numpy(), positions.numpy(), rotary.main_inv_freq.numpy(), inverse=inverse), expected)


@pytest.mark.parametrize("renormalize", [True, False], ids=["mixtral", "qwen2_moe"])
def test_a_router(renormalize):
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
    from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeTopKRouter

    if renormalize:
        router = MixtralTopKRouter(transformers.MixtralConfig(hidden_size=32))
    else:
        router = Qwen2MoeTopKRouter(transformers.Qwen2MoeConfig(hidden_size=32))
    router.weight.normal_(std=0.3)
    logits, weights, indices = router(torch.randn(50, 32))
    actual_weights, actual_indices = ref.softmax_topk(logits.numpy(), router.top_k, renormalize=renormalize)
    np.testing.assert_array_equal(actual_indices, indices)
    np.testing.assert_allclose(actual_weights, weights, rtol=2e-6)
    dense = ref.softmax_topk_dense(logits.numpy(), router.top_k, renormalize=renormalize)
    np.testing.assert_allclose(dense, torch.zeros_like(logits).scatter(1, indices, weights), rtol=2e-6)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 8.0},
        {"rope_type": "yarn", "factor": 40.0},
        {"rope_type": "yarn", "factor": 32.0, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
@pytest.mark.parametrize(("rope_dim", "base"), [(64, 10_000.0), (128, 500_000.0)])
def test_rope_frequencies(scaling, rope_dim, base):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    scaling = scaling | {"rope_theta": base, "original_max_position_embeddings": 4096}
    config = transformers.LlamaConfig(head_dim=rope_dim, rope_parameters=scaling, max_position_embeddings=131_072)
    actual = lowbit.rope_frequencies(rope_dim, base, scaling=config.rope_parameters)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, LlamaRotaryEmbedding(config).inv_freq, rtol=2e-6)
