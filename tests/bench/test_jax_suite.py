import jax.numpy as jnp
import pytest
import torch

pytest.importorskip("triton")

from lowbit.bench import jax as suite
from lowbit.bench import weights
from lowbit.bench.results import OURS, Options, WrongResult

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its stand-ins keep both frameworks on the CPU")


@pytest.fixture
def tiny(cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(suite, "CALLS", 2)
    monkeypatch.setattr(suite, "LAYERS", 1)
    monkeypatch.setattr(suite, "random_weights", lambda format, shape: weights.random_weights(format, shape, "cpu"))
    monkeypatch.setattr(suite.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return lambda *cases: list(suite.run(Options(["q8_0"], [1], [(8, 64)], groups=cases)))


def test_each_table_gets_its_rows(tiny):
    rows = tiny("chain", "linear", "rope_into_cache")
    assert [list(row.device_us) for row in rows] == [[OURS, suite.DENSE]] + [[OURS, suite.NUMPY]] * 4


def test_a_wrong_result_is_not_timed(tiny, monkeypatch):
    monkeypatch.setitem(suite._PLAIN, "gated_activation", lambda gate, up, **_: jnp.tanh(gate) * up)
    with pytest.raises(WrongResult, match="gated_activation on JAX gave a wrong result"):
        tiny("gated_activation")


def test_it_needs_a_gpu_for_jax(monkeypatch):
    monkeypatch.setattr(suite.jax, "default_backend", lambda: "cpu")
    with pytest.raises(WrongResult, match="JAX finds no GPU"):
        next(suite.run(Options()))
