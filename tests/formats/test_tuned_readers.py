"""Triton's tuned readers follow the parts of a declaration, and give what the generic readers give."""

import dataclasses

import pytest
import torch

from lowbit import FORMATS
from lowbit.bench.weights import random_weights

tk = pytest.importorskip("lowbit.triton_kernels")
formats = pytest.importorskip("lowbit.triton_kernels.formats")
tuned = formats.tuned

USERS = ("q5_0", "q8_0", "q4_k", "mxfp4", "nvfp4", "iq1_m", "iq2_xs", "iq3_s", "q2_0", "uint4_g128", "fp8_channel")


def readers_of(name):
    F = formats.decoder(name, 256, 256)
    return {F.read_factors, *(getattr(F, role).read for role in FORMATS[name].parts)}


def renamed(register, name, prefix):
    return register(dataclasses.replace(FORMATS[name], name=prefix + name, type_id=None, oracle=None)).name


def test_every_tuned_reader_is_chosen_under_any_name(register):
    chosen = set().union(*(readers_of(renamed(register, name, "copy_")) for name in USERS))
    assert chosen >= {read for _, read in tuned.NUMBER_READERS + tuned.FACTOR_READERS}


@pytest.mark.parametrize("name", USERS)
def test_the_generic_readers_agree(name, register, monkeypatch, device):
    w, x = random_weights(name, (3, 512), device), torch.eye(512, device=device)[509]
    expected, quick = tk.dequantize(w), readers_of(name)
    monkeypatch.setattr(tuned, "NUMBER_READERS", [])
    monkeypatch.setattr(tuned, "FACTOR_READERS", [])
    generic = dataclasses.replace(w, format=renamed(register, name, "generic_"))
    assert readers_of(generic.format) != quick
    assert torch.equal(tk.dequantize(generic), expected)
    assert torch.equal(tk.linear(x, generic), expected[:, 509])
