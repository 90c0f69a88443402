"""The parts of the audit's CUDA adapters that a CPU can check."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalBias

from lowbit.conformance import Unsupported


@pytest.fixture
def sdpa(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "kernels" / "audit")
    return importlib.import_module("sdpa_adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's reasons for declining
def test_a_backend_without_a_kernel_is_skipped(sdpa):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(Unsupported, match="torch declines"):
        sdpa.attention_by(SDPBackend.CUDNN_ATTENTION)(x, x, x)


def test_cuda_flash_gets_only_full_and_causal_attention(sdpa):
    full, flash = torch.ones(2, 1, 3, 5, dtype=torch.bool), SDPBackend.FLASH_ATTENTION
    assert sdpa._cuda_mask(full, flash) is None
    assert isinstance(sdpa._cuda_mask(full.tril(2), flash), CausalBias)
    with pytest.raises(Unsupported, match="neither full nor causal"):
        sdpa._cuda_mask(full.tril(), flash)
    assert torch.equal(sdpa._cuda_mask(full.tril(), SDPBackend.CUDNN_ATTENTION), full.tril())
