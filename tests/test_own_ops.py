"""Ops that a user defines, by the route that the built-in ones take."""

from collections.abc import Sequence

import pytest
import torch

import lowbit
from lowbit import Array, QuantizedTensor, Spec, metal_kernels, ops, ref
from lowbit.frameworks.torch_backend import TorchBackend
from lowbit.frameworks.torch_gradients import gradient_of


@pytest.fixture(autouse=True)
def forget_new_ops():
    before = set(ops.OPS)
    yield
    torch.compiler.reset()
    for name in set(ops.OPS) - before:
        del ops.OPS[name]
        for package in (ref, metal_kernels):
            if hasattr(getattr(package, name, None), "definition"):
                delattr(package, name)


def define_power(exponent):
    @lowbit.op
    def power(x: Array, scale: float = 1.0, *, out: Array | None = None) -> Spec:
        """A scaled power."""
        ops.checks.check_array("power", "x", x, ("float32",))
        return Spec(x.shape, x.dtype)

    power.implement("ref")(lambda x, scale: scale * x**exponent)
    power.implement("metal")(lambda y, x, scale: y.copy_(scale * x**exponent))
    return power


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_an_op_appears_in_its_backends_with_its_checks():
    define_power(2)
    x, out = torch.tensor([1.0, 3]), torch.zeros(4)
    assert ref.power(x, scale=2).tolist() == compiled(metal_kernels.power)(x, 2.0).tolist() == [2, 18]
    metal_kernels.power(x, out=out[::2])
    assert out.tolist() == [1, 0, 9, 0]
    for backend in (ref, metal_kernels):
        with pytest.raises(TypeError, match=r"power: x is float16\[2\], but must be float32"):
            backend.power(x.half())


def test_a_second_definition_replaces_the_first():
    x = torch.tensor([2.0])
    for exponent in (2, 3):
        define_power(exponent)
        assert metal_kernels.power(x) == torch.ops.lowbit_metal.power(x, 1.0) == 2**exponent


def test_a_gradient_can_be_added():
    power, x = define_power(2), torch.tensor([3.0], requires_grad=True)
    with pytest.raises(NotImplementedError, match="power: the kernels have no gradient for x"):
        metal_kernels.power(x).backward()
    gradient_of(power)(lambda backend, needed, grad, x, scale: {"x": 2 * scale * x * grad})
    metal_kernels.power(x, 5).backward()
    assert x.grad == 30


@pytest.mark.parametrize("wrap", [lambda function: function, compiled])
def test_a_mutated_argument_is_written_and_returned(wrap):
    @lowbit.op(mutates=["total"])
    def accumulate(total: Array, x: Array) -> Spec:
        return Spec(total.shape, total.dtype)

    @accumulate.implement("metal")
    def function(before, total, x):
        before.copy_(total)
        total.data += x

    total, x = torch.ones(2), torch.tensor([1.0, 2])
    before, after = wrap(function)(total, x)
    assert after is total and total._version > 0
    assert (before.tolist(), total.tolist()) == ([1, 1], [2, 3])
    with pytest.raises(ValueError, match="accumulate: total overlaps x"):
        function(total, total)
    with pytest.raises(NotImplementedError, match="writes in place has no gradient"):
        function(total, x.requires_grad_())


def test_weights_pass_through_the_dispatcher_with_any_array_names():
    @lowbit.op
    def total_gain(weights: Sequence[QuantizedTensor], extra: QuantizedTensor | None = None) -> Spec:
        return Spec((), "float32")

    def fill(y, weights, extra):
        assert extra is None and [w.shape for w in weights] == [(2, 32)] * 2
        y.copy_(sum(w.arrays["my gain"] for w in weights))

    function = TorchBackend("lowbit_test", ["cpu"]).register(total_gain, fill)
    w = QuantizedTensor.from_ggml(torch.zeros(36, dtype=torch.uint8), "q4_0", (2, 32))
    w.arrays["my gain"] = torch.tensor(4.0)
    assert compiled(function)([w, w]) == 8


def unannotated(x) -> Spec: ...
def no_result(x: Array): ...
def no_array(size: int) -> Spec: ...
def early_out(out: Array, x: Array) -> Spec: ...
def linear(x: Array) -> Spec: ...
def emulator(x: Array) -> Spec: ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: lowbit.op(unannotated), "cannot take the parameter `x`"),
        (lambda: lowbit.op(no_result), "annotate the result"),
        (lambda: lowbit.op(no_array), "needs an array argument"),
        (lambda: lowbit.op(early_out), "out must come last"),
        (lambda: lowbit.op(linear), "linear is a built-in op"),
        (lambda: lowbit.op(mutates=["y"])(emulator), "'y' is to be written, but the arrays are x"),
        (lambda: lowbit.op(emulator).implement("cuda"), "must be one of ref, triton, metal"),
        (lambda: lowbit.op(emulator).implement("metal"), "emulator exists, and is not an op"),
    ],
)
def test_a_definition_that_cannot_work_is_refused(define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()
