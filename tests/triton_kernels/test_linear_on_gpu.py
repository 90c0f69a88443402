"""What only a GPU can show: huge sizes, streams, graphs, and memory."""

from types import SimpleNamespace

import pytest
import torch

from lowbit import FORMATS, QuantizedTensor
from lowbit import triton_kernels as tk
from lowbit.bench.timing import require_close
from lowbit.bench.weights import random_weights
from lowbit.conformance import assert_conforms
from lowbit.triton_kernels.launch import A100, overriding
from lowbit.triton_kernels.matmul import clustered, costs, slabs

pytestmark = pytest.mark.gpu
MATMULS = SimpleNamespace(linear=tk.linear, expert_linear=tk.expert_linear, DEVICE="cuda")
every_regime = pytest.mark.parametrize("m", [1, 3, 16, 64, 130, 520])


def activations(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@every_regime
def test_rows_of_x_and_out_past_2_to_the_31(m):
    w, x, stride = random_weights("q5_k", (64, 512)), activations(m, 512), 2**31 // max(1, m - 1) // 16 * 16 + 16
    buffer = x.new_empty(m * stride)
    far_x, far_out = buffer.as_strided((m, 512), (stride, 1)), buffer.as_strided((m, 64), (stride, 1), 1024)
    assert torch.equal(tk.linear(far_x.copy_(x), w, out=far_out), tk.linear(x, w))


@pytest.mark.parametrize("format", ["q8_0", "nf4"])
def test_weights_past_2_to_the_31_bytes(format):
    n, k = 2**32 // 8192 + 256, 8192
    w, last = random_weights(format, (n, k)), torch.arange(n - 256, n, device="cuda")
    tail = tk.dequantize(w, rows=last)
    assert torch.equal(tk.dequantize(w, torch.bfloat16)[-256:], tail.bfloat16())
    for m in (1, 3, 64, 130, 520):
        x = activations(m, k)
        require_close("linear", tk.linear(x, w)[:, -256:], x.float() @ tail.T, 0.03)


@pytest.mark.parametrize("tokens", [1, 8192])
def test_a_last_expert_past_2_to_the_31_bytes_and_65536_slots(tokens):
    w = random_weights("q8_0", (2**31 // (256 * 544) + 1, 256, 512))
    last_two = QuantizedTensor.from_ggml(w.arrays["data"][-2:], "q8_0", (2, 256, 512))
    x, experts = activations(tokens, 512), torch.randint(2, (tokens, 8), device="cuda")
    both = torch.einsum("tk,enk->ten", x.float(), tk.dequantize(last_two))
    expected = both.gather(1, experts[..., None].expand(-1, -1, 256))
    require_close("expert_linear", tk.expert_linear(x, w, experts + w.shape[0] - 2), expected, 0.05)


@pytest.mark.parametrize("format", ["q3_k", "q4_k", "q5_k"])
@pytest.mark.parametrize("shape", [(576, 1536), (4099, 4096), (4099, 6144)], ids=str)
def test_the_kernels_that_only_the_size_of_a_layer_chooses(format, shape):
    w = random_weights(format, shape)
    for m in (1, 3, 7, 16, 64, 100, 256):
        x = activations(m, shape[1])
        require_close(f"linear, {m} rows", tk.linear(x, w), x.float() @ tk.dequantize(w).T, 0.03)


@pytest.mark.parametrize("format", ["q3_k", "q4_0", "q4_k", "q5_k", "q6_k", "nf4"])
def test_the_kernels_for_layers_conform_on_small_matrices(format):
    with overriding(weights=2**26):
        assert_conforms(SimpleNamespace(linear=tk.linear, DEVICE="cuda"), format=format, cases=30, failures=None)


@pytest.mark.parametrize("format", ["q4_0", "q5_k", "q6_k", "nf4"])
@pytest.mark.parametrize("slices", [2, 4])
def test_the_k_slices_that_long_rows_get_conform_on_short_ones(monkeypatch, format, slices):
    def divide(tiles, spans, warps, slices_per_sm, sms):
        return clustered.Division(0, min(slices, 2 if slices_per_sm < 4 else 4), 2 if spans > slices else 1)

    monkeypatch.setattr(clustered, "_divide", divide)
    assert_conforms(MATMULS, format=format, cases=30, failures=None)


@pytest.mark.parametrize("tile", costs.STREAMED_SHAPES, ids=str)
def test_stream_k_is_exact_while_another_stream_takes_sms(monkeypatch, tile):
    """Each row of x picks one column of w, so a span that is lost, added twice or read too early shows."""
    monkeypatch.setattr(costs, "estimates", lambda _: [costs.Estimate(0, "staged", *tile, streams=True)])
    for m, n, k in (300, 11008, 4096), (700, 5760, 2816), (150, 1024, 8192), (2000, 8192, 1024):
        w, columns = random_weights("q4_k", (n, k)), torch.randint(k, (m,), device="cuda")
        x, streams = torch.eye(k, dtype=torch.bfloat16, device="cuda")[columns], [torch.cuda.Stream() for _ in "ab"]
        expected, results = tk.dequantize(w, torch.bfloat16).T[columns], []
        torch.cuda.synchronize()
        for stream in streams * 10:
            with torch.cuda.stream(stream):
                results.append(tk.linear(x, w))
        torch.cuda.synchronize()
        assert all(torch.equal(y, expected) for y in results)


@pytest.mark.parametrize("format", ["q3_k", "q5_k", "nf4"])
@pytest.mark.parametrize("m", [1, 4, 16, 32])
@pytest.mark.parametrize("size", [1024, 5120])
def test_a_layer_that_starts_early_waits_for_the_one_before(format, m, size):
    w, x = random_weights(format, (size, size)), activations(m, size)

    def layers(between):
        y = x
        for _ in range(6):
            y = tk.linear(y, w)
            between()
        return y

    expected, graph = layers(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layers(lambda: None)
    graph.replay()
    assert expected.isfinite().all()
    assert torch.equal(y, expected)


def test_a_call_to_cublas_is_repeated_on_new_inputs_without_being_chosen_again(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 2**17)
    for call in range(4):
        w, x = random_weights("q5_k", (700, 512)), activations(601, 512)
        if call == 2:
            monkeypatch.delattr(slabs, "multiply")
        require_close("slabs", tk.linear(x, w), x.float() @ tk.dequantize(w).T, 0.05)


def test_torch_keeps_its_own_precision_after_a_call_to_cublas(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    w, x = random_weights("q5_k", (512, 512)), activations(512, 512).float() * 1.001
    rough, exact = x @ tk.dequantize(w).T, x.double() @ tk.dequantize(w).double().T
    require_close("slabs", tk.linear(x, w), exact, 2e-5)
    assert torch.equal(x @ tk.dequantize(w).T, rough)
    assert (rough - exact).abs().max() > 2e-4 * exact.std()


def test_70000_rows():
    w, x, bias = random_weights("q5_k", (64, 256)), activations(70000, 256), activations(64).float() / 8
    expected = x.float() @ tk.dequantize(w).T
    require_close("slabs", tk.linear(x, w), expected, 0.05)
    require_close("with a bias", tk.linear(x, w, bias), expected + bias, 0.05)
    rows = torch.arange(70000, device="cuda") % 64
    assert torch.equal(tk.dequantize(w, rows=rows), tk.dequantize(w)[rows])


@every_regime
def test_a_graph_replays_with_new_inputs_after_a_larger_eager_call(m):
    w, x = random_weights("q5_k", (256, 4096)), activations(m, 4096)
    tk.linear(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tk.linear(x, w)
    tk.linear(activations(64, 4096), random_weights("q5_k", (1024, 4096)))
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, tk.linear(x, w))


@every_regime
def test_a_side_stream_waits_for_its_own_work(m):
    w, fresh = random_weights("q5_k", (256, 4096)), activations(m, 4096)
    expected, x = tk.linear(fresh, w), torch.zeros_like(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = tk.linear(x.copy_(fresh), w)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("m", [1, 4, 16, 64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_up_to_64_rows_no_copy_of_the_weights_is_made(m, dtype):
    w, x = random_weights("q5_k", (14336, 4096)), activations(m, 4096).to(dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tk.linear(x, w)
    assert torch.cuda.max_memory_allocated() - before < w.nbytes / 4


@pytest.mark.parametrize("format", FORMATS)
def test_the_kernels_for_other_cards_conform_on_this_one(format):
    with overriding(like=A100):
        assert_conforms(MATMULS, format=format, cases=6, failures=None)
