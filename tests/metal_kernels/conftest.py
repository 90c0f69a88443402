import pytest
import torch
from torch.overrides import TorchFunctionMode

from lowbit.metal_kernels import emulator, launch


@pytest.fixture(scope="session")
def run_snippet():
    """Runs a few statements with a thread `i` to each element of `x`, in groups of 64, and returns `y`."""

    def run(body, x=None, header="", outputs=None, **options):
        x = torch.zeros(64) if x is None else x
        y = torch.zeros(len(x) if outputs is None else (outputs, len(x)))
        source = f"""#include <metal_stdlib>
{header}
using namespace metal;
kernel void snippet(device float* y, device const float* x, uint i [[thread_position_in_grid]]) {{
  {body}
}}"""
        emulator.compile_shader(source, **options).snippet(y, x, threads=len(x), group_size=64)
        return y

    return run


@pytest.fixture(scope="session")
def evaluate(run_snippet):
    """The value of each Metal expression for each element of `x`, from one compilation."""

    def run(expressions, x, header=""):
        body = "\n".join(f"y[{row * len(x)} + i] = float({text});" for row, text in enumerate(expressions))
        return dict(zip(expressions, run_snippet(body, x, header, len(expressions))))

    return run


class OnMps(torch.Tensor):
    """A CPU tensor that says it is on an Apple GPU."""

    device = torch.device("mps")


class MpsFactories(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")) != "mps":
            return function(*args, **kwargs)
        return function(*args, **{**kwargs, "device": "cpu"}).as_subclass(OnMps)


class MockMps:
    """Stands in for `torch.mps.compile_shader`: it refuses what torch refuses, and emulates the rest."""

    max_threads_per_threadgroup = 1024

    def __init__(self):
        self.compiled, self.launched = [], []

    def place(self, tensor):
        return tensor.as_subclass(OnMps)

    def compile_shader(self, source):
        assert '#include "' not in source, "torch pastes in only its own headers"
        self.compiled.append(source)
        library = emulator.compile_shader(source)
        return emulator.Library({name: self._kernel(name, getattr(library, name)) for name in dir(library)})

    def _kernel(self, name, kernel):
        def call(*arguments, threads, group_size):
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            assert all(isinstance(tensor, OnMps) and tensor.numel() for tensor in tensors)
            self.launched.append(name)
            on_cpu = (a.as_subclass(torch.Tensor) if isinstance(a, OnMps) else a for a in arguments)
            kernel(*on_cpu, threads=threads, group_size=group_size)

        call.max_threads_per_threadgroup = self.max_threads_per_threadgroup
        return call


@pytest.fixture
def mps(monkeypatch):
    mock = MockMps()
    monkeypatch.setattr(torch.mps, "compile_shader", mock.compile_shader)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with MpsFactories():
        yield mock
    launch._kernel.cache_clear()
    launch._placeholder.cache_clear()
