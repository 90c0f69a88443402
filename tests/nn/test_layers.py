import copy
import pickle

import pytest
import safetensors.torch
import torch

import lowbit
from lowbit import nn, ref
from lowbit.bench.weights import random_weights
from lowbit.conformance.backends import missing
from lowbit.nn.backends import kernels_for


def decoded(w):
    return kernels_for(w.arrays["data"], None).dequantize(w)


def assert_same_arrays(layer, w):
    torch.testing.assert_close(layer.weight.arrays, w.arrays, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [None, "triton", "metal"])
def test_linear(backend, device):
    if backend and (reason := missing(backend)):
        pytest.skip(reason)
    device = "cpu" if backend == "metal" else device
    w, bias, x = random_weights("nf4", (6, 64), device), torch.randn(6), torch.randn(1, 1, 64, device=device)
    layer = nn.Linear(w, bias, backend=backend)
    torch.testing.assert_close(layer(x), x @ decoded(w).T + bias.to(device))
    assert [name for name, p in layer.requires_grad_().named_parameters() if p.requires_grad] == ["bias"]


def test_the_device_chooses_the_backend_unless_told(device):
    tensor = torch.empty(0, device=device)
    assert kernels_for(tensor, None).__name__ == f"lowbit.{'triton_kernels' if device == 'cuda' else 'nn.reference'}"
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


@pytest.mark.parametrize("format", ["q8_0", "nf4"])
def test_experts_and_their_gradient(format, device):
    w, x = random_weights(format, (3, 6, 64), device), torch.randn(2, 64, device=device, requires_grad=True)
    experts = torch.tensor([[2, 0], [1, 3]], device=device)
    with_absent = torch.cat([decoded(w), torch.zeros(1, 6, 64, device=device)])
    ours, expected = nn.Experts(w)(x, experts), torch.einsum("tk,tsnk->tsn", x, with_absent[experts])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, expected)))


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


def version_1_state(w):
    fields = f'"format": "nf4", "shape": {list(w.shape)}, "block_size": {w.block_size}'
    description = f'{{"version": 1, {fields}, "nested_block_size": {w.nested_block_size or "null"}}}'.encode()
    arrays = {f"packed.{name}": array for name, array in w.arrays.items()}
    return arrays | {"packed._extra_state": torch.tensor(list(description)).byte()}


@pytest.mark.parametrize("assign", [False, True])
def test_version_1_held_scales_as_floats(assign):
    w, other = (random_weights("nf4", (6, 64), "cpu") for _ in range(2))
    layer = nn.Linear(other)
    layer.load_state_dict(version_1_state(w), assign=assign)
    assert_same_arrays(layer, w)


@pytest.mark.parametrize("assign", [False, True])
def test_scales_of_another_dtype_are_refused(assign):
    w, other = (random_weights("nf4", (6, 64), "cpu") for _ in range(2))
    layer = nn.Linear(w)
    for state in (version_1_state(other), nn.Linear(other).state_dict()):
        state["packed.absmax"] = state["packed.absmax"].half()
        with pytest.raises(RuntimeError, match=r"packed.absmax is float16\[\d+\] in the state_dict"):
            layer.load_state_dict(state, assign=assign)
    assert_same_arrays(layer, w)


def test_layers_over_one_packed_stay_tied(device):
    embedding = nn.Embedding(random_weights("nf4", (6, 64), "cpu"))
    pair = copy.deepcopy(torch.nn.Sequential(embedding, nn.Linear(embedding.packed))).to(device)
    w = random_weights("nf4", (6, 64), device)
    pair[0].load_state_dict(nn.Embedding(w).state_dict())
    assert_same_arrays(pair[1], w)


def test_the_weight_is_a_quantized_tensor_to_every_backend(device):
    w, x = random_weights("nf4", (6, 64), device), torch.randn(2, 64, device=device)
    layer, linear = nn.Linear(w), kernels_for(x, None).linear
    assert isinstance(layer.weight, lowbit.QuantizedTensor)
    assert type(layer.weight.to("cpu")) is type(pickle.loads(pickle.dumps(layer.weight))) is lowbit.QuantizedTensor
    assert (ref.dequantize(layer.weight) == ref.dequantize(w)).all()
    compiled = torch.compile(lambda x: linear(x.to(layer.weight.dtype), layer.weight), fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), layer(x))


def test_reading_the_weight_decodes_it_and_leaves_it_packed(device):
    w, x = random_weights("q8_0", (6, 64), device), torch.randn(2, 64, device=device)
    layer, dense = nn.Linear(w), decoded(w)
    assert torch.equal(x @ layer.weight.T, x @ dense.T)
    assert torch.equal(torch.cat([layer.weight, 2 * layer.weight[1:]]), torch.cat([dense, 2 * dense[1:]]))
    assert torch.equal(layer.weight.to(torch.bfloat16).mul_(2), 2 * dense.bfloat16())
    assert_same_arrays(layer, w)


WRITES = {
    "add": lambda layer: setattr(layer.weight, "data", layer.weight.data.add_(1)),
    "copy": lambda layer: layer.weight.data.copy_(torch.ones(6, 64)),
    "view": lambda layer: layer.weight.data[2:].T[3].zero_(),
    "item": lambda layer: layer.weight.__setitem__(1, 5.0),
    "init": lambda layer: torch.nn.init.constant_(layer.weight, 3.0),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_the_weight_makes_the_layer_dense(write, mode, device):
    w = random_weights("q8_0", (6, 64), device)
    layer, dense = nn.Linear(w), nn.dequantize_model(nn.Linear(w))
    with mode():
        write(layer)
        write(dense)
    assert type(layer) is torch.nn.Linear
    assert torch.equal(layer.weight, dense.weight)
