"""The suites that time lowbit beside plain torch and transformers. Each checks that the two sides agree."""

import pytest
import torch

pytest.importorskip("triton")

from lowbit.bench import decode, models, ops, plain_torch
from lowbit.bench.results import OURS, Options, WrongResult
from lowbit.conformance import Plain

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its stand-ins are for the CPU")


@pytest.fixture
def run_ops(cpu_as_gpu, monkeypatch):
    """With one query, and whole pages, as in the benchmark."""
    monkeypatch.setattr(Plain, "size", lambda _, checked, timed: 64 if timed == 2048 else min(checked, timed))
    return lambda name: list(ops.run(Options(["q8_0"], [1], [(8, 32)], groups=[name])))


@pytest.mark.parametrize("name", [name for name in ops.CASES if not name.endswith("_partial")])
def test_plain_torch_does_what_the_op_does(name, run_ops):
    assert [row.op for row in run_ops(name)[:3]] == ["eager torch", "compiled torch", "CUDA graph"]


def test_a_wrong_result_is_not_timed(run_ops, monkeypatch):
    monkeypatch.setattr(plain_torch, "gated_activation", lambda gate, up, **_: gate * up)
    with pytest.raises(WrongResult, match="gave a wrong result"):
        run_ops("gated_activation")


def test_a_model_stands_beside_its_dense_twin(cpu_as_gpu, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    monkeypatch.setitem(models.ARCHITECTURES, "mistral", sizes | {"num_attention_heads": 2, "num_key_value_heads": 2})
    monkeypatch.setattr(decode, "DEVICE", "cpu")
    rows = list(models.run(Options(groups=["mistral"])))
    assert {"prompt", "training", "from_pretrained"} < {row.group for row in rows}
    assert all(list(row.device_us) == [OURS, models.DENSE] for row in rows)
