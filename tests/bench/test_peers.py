"""The suites that compare with other libraries and with dense training, on the CPU."""

import pytest
import torch

from lowbit.bench import decode, int4, made_up_models, peer_humming, peer_vllm, peers, training
from lowbit.bench.results import OURS, Options, WrongResult


@pytest.fixture
def small(cpu_as_gpu, monkeypatch):
    sizes = {"DEVICE": "cpu", "SHAPES": [(16, 128)], "EXPERTS": (4, 16, 128), "TOP_K": 2, "FP8_FROM": 2}
    for name, value in (sizes | {"device_us": lambda *_: 2.0}).items():
        monkeypatch.setattr(peers, name, value)
    monkeypatch.setattr(int4, "copies_for", lambda nbytes: 1)
    monkeypatch.setattr(peer_humming, "is_installed", lambda: False)
    monkeypatch.setattr(peer_vllm, "is_installed", lambda: True)


def stand_in(monkeypatch, zero):
    def layer(w):
        codes = (w.words()[..., None] >> 4 * torch.arange(8) & 15).flatten(1)
        dense = (codes - zero) * w.scales.float().repeat_interleave(w.group, dim=1)
        return int4.Layer(lambda x, copy: x.float() @ copy.T, [dense], w.decoded())

    monkeypatch.setattr(peer_vllm, "marlin", layer)
    monkeypatch.setattr(peer_vllm, "machete", layer)


def test_the_installed_peers_take_part(small, monkeypatch):
    stand_in(monkeypatch, zero=8)
    rows = list(peers.run(Options(["q4_0"], [2])))
    assert [row.group for row in rows] == ["q4_0, 2 rows", "q4_0 in FP8, 2 rows", "q4_0, 2 tokens"]
    assert list(rows[0].device_us) == [OURS, "Marlin g32", "Marlin g128", "Machete g128", "fastest peer", "dense"]


def test_a_peer_with_a_wrong_result_is_not_timed(small, monkeypatch):
    stand_in(monkeypatch, zero=7)
    with pytest.raises(WrongResult, match="Marlin g32"):
        list(peers.run(Options(["q4_0"], [1])))


def test_training_is_timed_beside_the_dense_model(monkeypatch):
    monkeypatch.setattr(training, "DEVICE", "cpu")
    monkeypatch.setattr(decode, "DEVICE", "cpu")
    monkeypatch.setitem(made_up_models.MODELS, "tiny", made_up_models.Shapes("llama", 1, 256, 256, 4, 2, 64, 64, False))
    [row] = training.run(Options(rows=[8], models=["tiny"]))
    assert (row.group, list(row.device_us)) == ("8 tokens", [OURS, "dense"])
