"""The decoder that is timed must be a Llama."""

import torch

from lowbit.bench.decode import gets_six_bits
from lowbit.bench.decoder import Decoder, Layer, Model, Sizes
from lowbit.nn.backends import kernels_for


def fused(*layers):
    return lambda x: torch.cat([layer(x) for layer in layers], dim=-1)


@torch.no_grad()
def test_steps_give_transformers_logits(tiny, device):
    dense, layers = tiny("llama").dense, []
    for index, layer in enumerate(dense.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
        qkv = [fused(q, k), v] if index else [fused(q, k, v)]
        first, second = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        layers.append(Layer(first, qkv, attention.o_proj, second, fused(mlp.gate_proj, mlp.up_proj), mlp.down_proj))
    model = Model(dense.model.embed_tokens, layers, dense.model.norm.weight, dense.lm_head)

    sizes = Sizes(layers=2, heads=4, kv_heads=2, head_dim=16, eps=dense.config.rms_norm_eps)
    cache = torch.full((2, 2, 3, 8, 2, 16), torch.nan, device=device)
    decoder = Decoder(
        kernels_for(cache, None if device == "cuda" else "metal"),
        sizes,
        cache,
        torch.compile if device == "cuda" else lambda f: f,
    )
    decoder.frequencies = dense.model.rotary_emb.inv_freq
    tokens = torch.tensor([5, 6, 7], device=device)
    history = tokens[:, None].clone()
    for _ in range(4):
        expected = dense(history).logits[:, -1]
        torch.testing.assert_close(decoder.step(model, tokens), expected, rtol=1e-4, atol=1e-4)
        history = torch.cat([history, expected.argmax(-1, keepdim=True)], dim=1)


def test_q4_k_m_gives_six_bits_to_half_of_the_layers():
    assert sum(gets_six_bits(layer, 32) for layer in range(32)) == 16
