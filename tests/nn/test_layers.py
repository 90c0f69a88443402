import copy
import pickle

import pytest
import safetensors.torch
import torch

import lowbit
from lowbit import nn
from lowbit.bench.weights import random_weights
from lowbit.nn.backends import kernels_for


def decoded(w):
    return kernels_for(w.arrays["data"], None).dequantize(w)


def assert_same_arrays(layer, w):
    torch.testing.assert_close(layer.weight.arrays, w.arrays, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [None, "triton"])
def test_linear(backend, device):
    w, bias, x = random_weights("nf4", (6, 64), device), torch.randn(6), torch.randn(1, 1, 64, device=device)
    layer = nn.Linear(w, bias, backend=backend)
    torch.testing.assert_close(layer(x), x @ decoded(w).T + bias.to(device))
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


def test_the_device_chooses_the_backend_unless_told(device):
    tensor = torch.empty(0, device=device)
    assert kernels_for(tensor, None).__name__ == f"lowbit.{'triton' if device == 'cuda' else 'metal'}_kernels"
    assert kernels_for(tensor, "triton").__name__ == "lowbit.triton_kernels"


def test_linear_follows_autocast(device):
    layer = nn.Linear(random_weights("q8_0", (6, 64), device))
    x = torch.randn(2, 64, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert torch.equal(y, layer(x.bfloat16()))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


def test_an_embedding_follows_the_modules_dtype(device):
    w, ids = random_weights("q8_0", (6, 64), device), torch.tensor([[5, 0]], device=device)
    layer = nn.Embedding(w, scale=2.0)
    assert torch.equal(layer(ids), 2 * decoded(w)[ids])
    assert torch.equal(layer.bfloat16()(ids), 2 * decoded(w)[ids].bfloat16())


def test_experts(device):
    w, x = random_weights("q8_0", (3, 6, 64), device), torch.randn(2, 64, device=device)
    experts = torch.tensor([[2, 0], [1, 1]], device=device)
    torch.testing.assert_close(nn.Experts(w)(x, experts), torch.einsum("tk,tsnk->tsn", x, decoded(w)[experts]))


@pytest.mark.parametrize("layer_type", [nn.Linear, nn.Embedding, nn.Experts])
def test_casts_copies_and_saving_keep_every_bit(layer_type, device):
    shape = (2, 6, 64) if layer_type is nn.Experts else (6, 64)
    w = random_weights("nf4", shape, device)
    layer = layer_type(w).to(torch.bfloat16).half().double().type(torch.float32).to("cpu", torch.float16).to(device)
    other = layer_type(random_weights("nf4", shape, device))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    for each in (layer, other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_arrays(each, w)


def test_a_state_of_another_format_with_the_same_size_is_refused():
    w = random_weights("q4_0", (6, 64), "cpu")
    layer, state = nn.Linear(w), nn.Linear(random_weights("iq4_nl", (6, 64), "cpu")).state_dict()
    with pytest.raises(RuntimeError, match=r'"iq4_nl".* in the state_dict, but .*"q4_0"'):
        layer.load_state_dict(state, strict=False)
    assert_same_arrays(layer, w)


def test_loading_a_state_does_not_write_to_a_mapped_file(tmp_path):
    w, other = (random_weights("q8_0", (6, 64), "cpu") for _ in range(2))
    lowbit.save_gguf(tmp_path / "w.gguf", {"w": w, "bias": torch.zeros(6)})
    mapped = lowbit.load_gguf(tmp_path / "w.gguf")
    layer = nn.Linear(mapped["w"].to("cpu"), mapped["bias"])
    layer.load_state_dict(nn.Linear(other, torch.ones(6)).state_dict())
    assert_same_arrays(layer, other)
    assert torch.equal(mapped["w"].to("cpu").arrays["data"], w.arrays["data"])
    assert not mapped["bias"].any()


def test_bad_arguments():
    w = random_weights("q8_0", (6, 64), "cpu")
    with pytest.raises(TypeError, match=r"weight is float32\[6, 64\], but must be a QuantizedTensor"):
        nn.Linear(torch.ones(6, 64))
    with pytest.raises(ValueError, match=r"must be \[n_experts, out_features, in_features\]"):
        nn.Experts(w)
    with pytest.raises(ValueError, match=r"bias is float32\[64\], but must be \[6\]"):
        nn.Linear(w, torch.ones(64))
    with pytest.raises(ValueError, match="backend is 'cuda'"):
        nn.Linear(w, backend="cuda")
    with pytest.raises(TypeError, match=r"dtype is torch\.float64"):
        nn.Embedding(w, dtype=torch.float64)


def test_a_state_of_version_1_stays_loadable():
    """This is what users have saved, so it must never change."""
    description = b'{"version": 1, "format": "q8_0", "shape": [1, 32], "block_size": 32, "nested_block_size": null}'
    data = torch.tensor([[0x00, 0x38, *range(32)]], dtype=torch.uint8)  # a scale of 0.5
    layer = nn.Linear(random_weights("q8_0", (1, 32), "cpu"))
    layer.load_state_dict({"packed.data": data, "packed._extra_state": torch.tensor(list(description)).byte()})
    assert layer(torch.ones(32)).item() == sum(range(32)) / 2
