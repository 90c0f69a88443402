"""The CPU backend of `lowbit.nn` gives the reference's values, and costs no more than it must."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

from lowbit import nn, ref
from lowbit.bench.weights import random_weights
from lowbit.nn import reference


def as_torch(array):
    return torch.from_numpy(np.array(array))


@pytest.mark.parametrize("format", ["q8_0", "nf4"])
def test_a_matrix_of_several_slabs(format, monkeypatch):
    monkeypatch.setattr(reference, "SLAB_WEIGHTS", 20 * 64)
    w, x, bias = random_weights(format, (50, 64), "cpu"), torch.randn(3, 2, 64), torch.randn(50)
    torch.testing.assert_close(reference.linear(x, w, bias), as_torch(ref.linear(x, w, bias)))
    assert reference.linear(x[:0], w).shape == (0, 2, 50)
    assert torch.equal(reference.dequantize(w), as_torch(ref.dequantize(w)))
    rows = torch.tensor([[-1, 50, 2**32 + 1, *range(49, 0, -2)]])
    assert torch.equal(reference.dequantize(w, rows=rows), as_torch(ref.dequantize(w, rows=rows)))


def test_attention_over_several_blocks_and_its_gradients():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 40, 4, 8), torch.randn(2, 2, 150, 2, 8)
    last = torch.arange(110, 150).expand(2, 40).clone()
    first = last - torch.tensor([[200], [5]])
    last[1, :3] = -1
    options = {"first": first, "last": last, "scale": 0.3, "soft_cap": 2.0}
    expected, pull_back = jax.vjp(lambda *qkv: ref.attention(*qkv, **options), q.numpy(), k.numpy(), v.numpy())
    inputs, grad = [each.clone().requires_grad_() for each in (q, k, v)], torch.randn_like(q)
    ours = reference.attention(*inputs, **options)
    torch.testing.assert_close(ours, as_torch(expected))
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), [*map(as_torch, pull_back(grad.numpy()))])


@torch.no_grad()
def test_a_new_prompt_length_compiles_nothing(tiny, save, caplog):
    model = nn.from_gguf(save(tiny("qwen3moe")), attn_implementation="lowbit")
    jax.clear_caches()
    with jax.log_compiles():
        for length in (2, 20):
            model(torch.arange(length)[None])
        assert "Compiling" in caplog.text
        caplog.clear()
        for length in (3, 17, 45, 64):
            model(torch.arange(length)[None])
    assert "Compiling" not in caplog.text


def test_jax_reads_a_layers_own_memory():
    layer = nn.Linear(random_weights("q8_0", (6, 64), "cpu"))
    misaligned = torch.zeros(6 * 68 + 8, dtype=torch.uint8)[8:].view(6, 68)  # as from a safetensors file
    layer.load_state_dict(layer.state_dict() | {"packed.data": misaligned}, assign=True)
    data = layer.weight.arrays["data"]
    assert reference.on_cpu(jax.device_put, data).data_ptr() == data.data_ptr()


def test_it_starts_no_jax_backend():
    """That would take memory on any GPU that JAX can see."""
    code = """
import sys; sys.modules["transformers"] = None
import torch, lowbit.nn
from jax._src import xla_bridge
model = lowbit.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 4)), "q8_0")
model(torch.ones(32, requires_grad=True)).sum().backward()
lowbit.nn.reference.attention(*torch.ones(3, 1, 1, 1, 8))
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
