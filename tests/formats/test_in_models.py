"""A user's format in the example, in a model, and in what is saved."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lowbit.nn
from lowbit import FORMATS, ref
from lowbit.conformance import assert_conforms
from lowbit.formats import Bits, Table

EXAMPLE = Path(__file__).parents[2] / "examples" / "new_format.py"


def test_the_example_runs_and_agrees_with_its_oracle(register, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.startswith("3.25 bits a weight, with an error of 16.")
    assert_conforms(ref, ["dequantize", "quantize"], format="cb3", failures=None)


@pytest.mark.parametrize("name", ["three_bits", "tiles"])
@torch.no_grad()
def test_a_saved_model_brings_its_format_along(name, declare, tmp_path, device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes)).to(device)
    ids = torch.arange(4, device=device)[None]
    dense, packed = model(ids).logits, lowbit.nn.quantize_model(model, declare(name).name)(ids).logits
    assert 0 < (packed - dense).norm() < 0.8 * dense.norm()
    model.save_pretrained(tmp_path)
    del FORMATS[name]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).to(device)(ids).logits, packed)


def test_a_state_is_refused_if_its_formats_name_now_means_something_else(declare, register):
    format = declare("three_bits")
    layer = lowbit.nn.Linear(ref.quantize(torch.ones(2, 32), "three_bits"))
    state = layer.state_dict()
    del FORMATS["three_bits"]  # as in another process
    register(dataclasses.replace(format, values=Table(range(8), Bits("q", 3))))
    with pytest.raises(RuntimeError, match="declaration"):
        layer.load_state_dict(state)
