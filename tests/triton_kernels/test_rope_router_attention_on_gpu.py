"""What only a GPU shows: large grids and offsets, streams, graphs and memory."""

import pytest
import torch

pytest.importorskip("triton")
from lowbit import triton_kernels as tk
from lowbit.conformance.backends import load_backend
from lowbit.conformance.case import draw_case
from lowbit.conformance.ops import attention
from lowbit.conformance.runner import check
from lowbit.triton_kernels.launch import overriding

pytestmark = pytest.mark.gpu


def rope(x):
    return torch.full((1,), 77, device=x.device), torch.linspace(0.1, 1, 16, device=x.device)


def partial(x):
    return tk.attention_partial(x, x[:, :, :1], x[:, :, 1:], last=x.shape[1] - 2, soft_cap=5.0)


# Each takes x [batch, seq, 2, 64], and treats the sequences of the batch alike.
CALLS = {
    "tail_rope": lambda x: tk.tail_rope(x, *rope(x)),
    "rmsnorm_rope": lambda x: tk.rmsnorm_rope(x, torch.ones(64, device=x.device), *rope(x)),
    "softmax_topk": lambda x: torch.cat(tk.softmax_topk(x.flatten(1)[:, :128], 4), dim=1),
    "softmax_topk_dense": lambda x: tk.softmax_topk_dense(x.flatten(1)[:, :128], 4),
    "attention": lambda x: tk.attention(x, x[:, :, :1], x[:, :, 1:]),
    "decode": lambda x: tk.attention(x[:, -1:], x, x),
    "merge_attention": lambda x: tk.merge_attention(2 * [partial(x)])[0],
}
EVERY_CALL = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    yield lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device=device)
    torch.cuda.empty_cache()  # some tests take 20 GB


@EVERY_CALL
def test_70000_rows(call, normal):
    x = normal(700, 3, 2, 64)
    assert torch.equal(call(x.repeat(100, 1, 1, 1))[-700:], call(x))


@EVERY_CALL
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31(call, normal, axis):
    x = normal(3, 20, 2, 64) if axis == 0 else normal(20, 3, 2, 64)
    strides = (2**30, 128, 64, 1) if axis == 0 else (128, 2**30, 64, 1)
    spread = x.new_empty(2**31 + 20 * 128).as_strided(x.shape, strides).copy_(x)
    assert torch.equal(call(spread), call(x))


@EVERY_CALL
def test_more_than_2_to_the_31_elements(call, normal):
    x = normal(512, 32, 2, 64)
    assert torch.equal(call(x.repeat(1025, 1, 1, 1))[-512:], call(x))


@EVERY_CALL
def test_a_side_stream(call, normal):
    x, late, stream = normal(2, 600, 2, 64), normal(2, 600, 2, 64), torch.cuda.Stream()
    expected = call(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a kernel on another stream would run before the copy
        actual = call(late.copy_(x))
    stream.synchronize()
    assert torch.equal(actual, expected)


@EVERY_CALL
def test_graph_replay_after_a_larger_call(call, normal):
    x, graph = normal(2, 600, 2, 64), torch.cuda.CUDAGraph()
    call(x)
    with torch.cuda.graph(graph):
        replayed = call(x)
    call(normal(4, 2000, 2, 64))
    for _ in range(2):
        x.copy_(normal(*x.shape))
        graph.replay()
        assert torch.equal(replayed, call(x))


def test_a_replayed_decode_step_follows_last(normal, device):
    q, cache, graph = normal(1, 1, 4, 64), normal(1, 4096, 2, 64), torch.cuda.CUDAGraph()
    last = torch.zeros(1, 1, dtype=torch.int32, device=device)
    tk.attention(q, cache, cache, last=last)
    with torch.cuda.graph(graph):
        replayed = tk.attention(q, cache, cache, last=last)
    for length in (3000, 5):
        last.fill_(length)
        graph.replay()
        assert torch.equal(replayed, tk.attention(q, cache, cache, last=length))


@pytest.mark.parametrize("op", [attention.ATTENTION, attention.ATTENTION_PARTIAL], ids=lambda op: op.name)
@pytest.mark.parametrize(
    ("shape", "sms"),
    [
        ((1, 300, 900, 4, 2, 128, 128), 1),
        ((2, 200, 450, 3, 1, 256, 192), 3),
        ((9, 20, 700, 8, 8, 64, 128), 5),
        ((5, 20, 600, 8, 8, 128, 128), None),
    ],
    ids=str,
)
def test_prefill_conforms_when_its_ring_buffers_wrap_several_times(monkeypatch, op, shape, sms):
    """The suite's own shapes are sized for the interpreter, and give a CTA only a tile or two of keys."""
    _, dtypes = attention.REGIMES[0]
    monkeypatch.setattr(attention, "REGIMES", [(attention.Shape(*shape), dtypes)] * 30)
    cases, backends = (draw_case(op, "", 0, index) for index in range(20)), [load_backend("triton")]
    with overriding(sms=sms):
        outcomes = [outcome for case in cases for outcome in check(case, backends)]
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
    assert sum(outcome.elements for outcome in outcomes) > 10**6


def test_128k_keys_need_no_score_matrix(normal):
    q, k, v = (normal(1, 2**17, 1, 128) for _ in range(3))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = tk.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 512  # and the counter of jobs
    q, k, v, out = (x[0, :, 0].double() for x in (q, k, v, out))
    expected = (k @ q[-1] / 128**0.5).softmax(dim=0) @ v
    assert (out[-1] - expected).norm() < 2**-8 * expected.norm()
