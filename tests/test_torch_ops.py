"""The kernels as torch ops. Triton's interpreter is slow, so without a GPU most of this runs on emulated Metal."""

import importlib
import inspect
import math
import pickle

import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowbit import FORMATS, QuantizedTensor, ops, ref
from lowbit.bench.weights import random_weights
from lowbit.frameworks import torch_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
kernels = importlib.import_module("lowbit.triton_kernels" if DEVICE == "cuda" else "lowbit.metal_kernels")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def floats(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def weights(*shape, format="nf4"):
    return random_weights(format, shape, DEVICE)


def integers(*values):
    return torch.tensor(values, device=DEVICE)


def qkv():
    return floats(2, 3, 4, 16), floats(2, 5, 2, 16), floats(2, 5, 2, 8)


def cache_arguments():
    """Q, K and V are slices of one projection, and the cache is stored as [batch, heads, capacity, dim]."""
    q, k, v = (part.unflatten(-1, (-1, 8)) for part in floats(2, 3, 64).split([32, 16, 16], dim=-1))
    keys, values = (floats(2, 2, 5, 8).transpose(1, 2) for _ in "kv")
    return q, k, v, keys, values, integers(4, -1, 0), integers(1, 7, 90), floats(3)


def pages():
    """Two pools, a table and lengths."""
    pools = (torch.randint(0x2000, (2, 1, words), dtype=torch.int16, device=DEVICE) for words in (1088, 576))
    return *pools, integers([1], [0]).int(), integers(3, 9).int()


PAGED = {"key_format": "q8_0", "value_format": "q4_0"}
CALLS = {
    "write_pages": lambda: ((floats(2, 1, 1, 32), floats(2, 1, 1, 32), *pages()[:3], integers(4)), PAGED),
    "read_pages": lambda: (pages()[1:], {"format": "q4_0", "rotate": False}),
    "paged_attention": lambda: ((floats(2, 1, 2, 32), *pages()), PAGED | {"rotate": False}),
    "paged_attention_partial": lambda: ((floats(2, 1, 1, 32), *pages()), PAGED | {"rotate": False, "first": 1}),
    "dequantize": lambda: ((weights(6, 64),), {"rows": integers([5, 0])}),
    "quantize": lambda: ((floats(3, 70), "nf4"), {"nested": True}),
    "quantize plain": lambda: ((floats(3, 23), "nf4"), {"block_size": 32}),
    "quantize blocks": lambda: ((floats(3, 64), "q8_0"), {}),
    "linear": lambda: ((floats(2, 3, 64), weights(6, 64), floats(6)), {}),
    "linear blocks": lambda: ((floats(64), weights(6, 64, format="q8_0")), {}),
    "expert_linear": lambda: ((floats(2, 64), weights(3, 6, 64), integers([0, 2], [1, 1])), {}),
    "expert_linear slots": lambda: (
        (floats(3, 2, 64), weights(3, 6, 64, format="q8_0"), integers([0, 2], [-1, 2], [3, 0])),
        {},
    ),
    "joint_linear": lambda: ((floats(2, 3, 64), [weights(6, 64), weights(2, 64, format="q8_0")]), {}),
    "joint_linear biases": lambda: (
        (floats(64), [weights(128, 64, format="q8_0") for _ in "ab"], [floats(128), floats(128)]),
        {},
    ),
    "add_rmsnorm": lambda: ((floats(2, 3, 10), floats(2, 3, 10), floats(10)), {"eps": 0.1, "weight_offset": 1}),
    "add_rmsnorm alone": lambda: ((floats(3, 10), None, floats(10)), {}),
    "gated_activation": lambda: (floats(2, 3, 20).chunk(2, dim=-1), {"activation": "gelu_tanh"}),
    "rope_into_cache": lambda: (cache_arguments(), {"k_weight": floats(8), "scale": 0.5}),
    "tail_rope": lambda: ((floats(2, 3, 2, 10), integers(1, 7, 90), floats(3)), {"inverse": True}),
    "rmsnorm_rope": lambda: (
        (floats(2, 3, 2, 10), floats(10), integers(1, 7, 90), floats(3)),
        {"eps": 0.1, "weight_offset": 1, "scale": 0.5},
    ),
    "softmax_topk": lambda: ((floats(3, 8), 2), {"renormalize": False}),
    "softmax_topk_dense": lambda: ((floats(3, 8).round(), 2), {"ties": "first"}),
    "attention": lambda: (qkv(), {"first": integers([0], [2]), "soft_cap": 2.0}),
    "attention_partial": lambda: (qkv(), {"first": 1, "last": 3, "scale": 0.5}),
    "merge_attention": lambda: (([(floats(1, 2, 3, 4), floats(1, 2, 3), floats(1, 2, 3).exp()) for _ in "ab"],), {}),
}
WITH_GRADIENT = {
    "linear": (0, 2),
    "expert_linear": (0,),
    "expert_linear slots": (0,),
    "tail_rope": (0,),
    "rmsnorm_rope": (0, 1),
}


def example(case):
    return getattr(kernels, case.split()[0]), *CALLS[case]()


def assert_same(result, expected):
    if isinstance(expected, QuantizedTensor):
        assert vars(result) | {"arrays": None} == vars(expected) | {"arrays": None}
        result, expected = result.arrays, expected.arrays
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("lowbit"):
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def test_every_op_has_a_case_and_its_definitions_signature():
    assert {case.split()[0] for case in CALLS} == set(kernels.__all__)
    for name in kernels.__all__:
        function, op = getattr(kernels, name), getattr(ops, name)
        assert inspect.signature(function).parameters == op.signature.parameters
        assert tuple(inspect.signature(getattr(ref, name)).parameters) == op.names
        assert function.__doc__ == getattr(ref, name).__doc__ == op.definition.__doc__
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("case", CALLS)
def test_opcheck(case):
    function, args, named = example(case)
    expected = function(*args, **named)
    for index in WITH_GRADIENT.get(case, ()):
        args[index].requires_grad_()
    with Recorder() as recorder:
        assert_same(function(*args, **named), expected)
    ((op, flat),) = recorder.calls
    assert set(torch.library.opcheck(op, flat).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CALLS)
def test_a_whole_graph_gives_the_eager_result(case):
    function, args, named = example(case)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(*args, **named), function(*args, **named))


def test_the_triton_ops_are_registered_too(device):
    from lowbit import triton_kernels as tk

    x = torch.randn(1, 2, 1, 4, device=device, requires_grad=True)
    rotate = torch.compile(tk.tail_rope, fullgraph=True, backend="aot_eager")
    rotate(x, torch.arange(2, device=device), torch.ones(2, device=device)).square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())


def test_out_is_filled_in_a_compiled_function():
    def fill(x, w, buffer):
        kernels.linear(x, w, out=buffer[:, 2:8])

    x, w, buffer = floats(3, 64), weights(6, 64), torch.full((3, 9), 7.0, device=DEVICE)
    expected = buffer.clone()
    fill(x, w, expected)
    torch.compile(fill, fullgraph=True, backend="aot_eager")(x, w, buffer)
    assert_same(buffer, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_views_of_one_projection_go_into_a_transposed_cache(compiled):
    function, args, named = example("rope_into_cache")
    expected = ref.rope_into_cache(*(x.cpu().clone() for x in args), **named | {"k_weight": named["k_weight"].cpu()})
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    q, _, _ = function(*args, **named)
    for ours, wanted in zip((q, *args[3:5]), expected):
        np.testing.assert_allclose(ours.cpu(), wanted, rtol=1e-5, atol=1e-5)


def test_autograd_notices_a_write_through_out():
    logits = floats(3, 8)
    loss = (floats(3, 8, requires_grad=True) * logits).sum()
    kernels.softmax_topk_dense(logits, 2, out=logits)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("case", WITH_GRADIENT)
def test_gradients_are_the_references(case):
    function, args, named = example(case)
    if case == "tail_rope":
        args[0][0, 0, 0, 0], args[0][1, 1, 1, 7] = math.inf, math.nan
    host = [value.to("cpu").map(np.asarray) if isinstance(value, QuantizedTensor) else value for value in args]
    host = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().numpy(), host)
    inputs = [args[index].requires_grad_() for index in WITH_GRADIENT[case]]
    result = function(*args, **named)
    grad = torch.randn_like(result)

    def loss(*arguments):
        return (getattr(ref, case.split()[0])(*arguments, **named) * grad.cpu().numpy()).sum()

    for ours, expected in zip(torch.autograd.grad(result, inputs, grad), jax.grad(loss, WITH_GRADIENT[case])(*host)):
        np.testing.assert_allclose(ours.cpu(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", FORMATS if DEVICE == "cuda" else ["nf4", "q8_0"])
def test_the_gradient_of_linear_sums_slabs_and_keeps_nothing_dense(format, dtype, monkeypatch):
    monkeypatch.setattr(torch_gradients, "SLAB_WEIGHTS", 3 * 256)
    x, w, grad = floats(256, dtype=dtype, requires_grad=True), weights(7, 256, format=format), floats(7, dtype=dtype)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = kernels.linear(x, w)
    assert sum(tensor.nbytes for tensor in saved) == w.nbytes
    y.backward(grad)
    dense = kernels.dequantize(w).double()
    roundings = 7 * 2.0**-23 + (2 * 2.0**-8 if dtype == torch.bfloat16 else 0)  # the sum's; a weight's and the result's
    assert ((x.grad - grad.double() @ dense).abs() <= roundings * (grad.double().abs() @ dense.abs())).all()


@pytest.mark.parametrize("format", ["nf4", "q8_0"])
@pytest.mark.parametrize("shape", [(3, 64), (3, 2, 64)])
def test_the_gradient_of_experts_in_bfloat16_takes_several_at_once(format, shape, monkeypatch):
    monkeypatch.setattr(torch_gradients, "GROUPED_WEIGHTS", 2 * 8 * 64)
    x, w = floats(*shape, dtype=torch.bfloat16, requires_grad=True), weights(5, 8, 64, format=format)
    experts, grad = integers([4, -1], [1, 0], [5, 1]), floats(3, 2, 8, dtype=torch.bfloat16)
    kernels.expert_linear(x, w, experts).backward(grad)
    dense = kernels.dequantize(w).double()[experts % 5] * (experts % 5 == experts)[..., None, None]
    formula = "tsn,tsnk->tk" if len(shape) == 2 else "tsn,tsnk->tsk"
    expected, size = (
        torch.einsum(formula, grad.double(), dense),
        torch.einsum(formula, grad.double().abs(), dense.abs()),
    )
    assert ((x.grad - expected).abs() <= 3 * 2.0**-8 * size).all()  # a weight's rounding, a slot's and the sum's


def test_linear_has_a_second_derivative():
    x, w = floats(2, 64, requires_grad=True), weights(6, 64)
    (first,) = torch.autograd.grad(kernels.linear(x, w).square().sum() / 2, x, create_graph=True)
    dense = kernels.dequantize(w)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.ones_like(x) @ dense.T @ dense)


def test_expert_linear_has_a_second_derivative():
    x, w = floats(2, 64, requires_grad=True), weights(3, 6, 64)
    y = kernels.expert_linear(x, w, integers([2], [2]))
    (first,) = torch.autograd.grad(y.square().sum() / 2, x, create_graph=True)
    dense = kernels.dequantize(w)[2]
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.ones_like(x) @ dense.T @ dense)


def test_tail_rope_does_not_hide_a_gradient_that_has_overflowed():
    x, grad = floats(1, 1, 1, 6, requires_grad=True), floats(1, 1, 1, 6)
    grad[..., 0] = grad[..., 5] = math.inf
    kernels.tail_rope(x, integers(3), floats(2)).backward(grad)
    assert x.grad.isfinite().flatten().tolist() == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    "case",
    [
        "softmax_topk",
        "softmax_topk_dense",
        "attention",
        "attention_partial",
        "merge_attention",
        "joint_linear",
        "add_rmsnorm",
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_an_op_without_a_gradient_says_so_in_the_backward_pass(case, compiled):
    function, args, named = example(case)
    tree_leaves(args)[0].requires_grad_()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    result = tree_leaves(function(*args, **named))[0]
    with pytest.raises(NotImplementedError, match=f"{case}: the kernels have no gradient"):
        result.sum().backward()


def test_scales_and_frequencies_have_no_gradient():
    w = weights(6, 64)
    w.arrays["code"].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"linear: the kernels have no gradient for w\.code"):
        kernels.linear(floats(64), w).sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient for frequencies"):
        kernels.tail_rope(floats(1, 1, 1, 4), integers(3), floats(2, requires_grad=True)).sum().backward()


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        kernels.linear(forward_ad.make_dual(floats(64), floats(64)), weights(6, 64))


def test_a_quantised_parameter_is_a_constant():
    w = kernels.quantize(floats(6, 64, requires_grad=True), "nf4")
    assert not any(array.requires_grad for array in w.arrays.values())


def test_errors_read_the_same_when_a_gradient_is_needed():
    x = floats(2, 64, requires_grad=True)
    with pytest.raises(TypeError, match="w is a dense float32"):
        kernels.linear(x, floats(6, 64))
    with pytest.raises(TypeError, match=r"Use w.to\(device\)"):
        kernels.linear(x, weights(6, 64).to("cpu").map(np.asarray))
    with pytest.raises(ValueError, match=r"out is float32\[3, 2, 6\]"):
        kernels.linear(x, weights(6, 64), out=floats(3, 2, 6))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CALLS)
def test_a_graph_captured_on_a_side_stream_sees_new_inputs(case):
    function, args, named = example(case)
    function(*args, **named)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*args, **named)
    kernels.linear(floats(200, 64), weights(512, 64))
    for _ in range(2):
        first = tree_leaves(args)[0]
        first = first.arrays["nested_absmax"] if isinstance(first, QuantizedTensor) else first
        first.copy_(torch.randn_like(first) if first.is_floating_point() else torch.randint_like(first, 2**14))
        graph.replay()
        assert_same(result, function(*args, **named))


@pytest.mark.gpu
def test_inductor_compiles_a_training_step():
    def step(x, w, bias):
        heads = kernels.linear(x.sin(), w, bias).unflatten(-1, (2, 3))
        return kernels.rmsnorm_rope(heads, bias[:3], torch.arange(3, device=DEVICE), bias.detach()[:1]).cos().sum()

    x, w, bias = floats(2, 3, 64, requires_grad=True), weights(6, 64), floats(6, requires_grad=True)
    compiled = torch.autograd.grad(torch.compile(step, fullgraph=True)(x, w, bias), (x, bias))
    torch.testing.assert_close(compiled, torch.autograd.grad(step(x, w, bias), (x, bias)), rtol=1e-4, atol=1e-5)
