import itertools
import runpy
from pathlib import Path

import pytest
import torch

from lowbit import nn

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_generate_prints_the_dense_models_text(tiny, save, capsys):
    source = tiny("llama")
    path = save(source)
    tokenizer = nn.load_tokenizer(path)
    expected = source.dense.cpu().generate(**tokenizer("cab", return_tensors="pt"), max_new_tokens=3, do_sample=False)
    runpy.run_path(EXAMPLES / "generate.py")["main"](path, "cab", tokens=3, float32=True)
    assert capsys.readouterr().out == tokenizer.decode(expected[0], skip_special_tokens=True) + "\n"


def test_chat_puts_the_prompt_in_the_files_template(tiny, save, capsys):
    source, main = tiny("llama"), runpy.run_path(EXAMPLES / "generate.py")["main"]
    source.metadata["tokenizer.chat_template"] = "[{{ messages[0]['content'] }}]"
    main(save(source), "[cab]", tokens=3, float32=True)
    plain = capsys.readouterr().out
    main(save(source), "cab", tokens=3, float32=True, chat=True)
    assert "[cab]" + capsys.readouterr().out == plain


def test_the_lora_loss_falls(tiny, save, capsys):
    runpy.run_path(EXAMPLES / "lora.py")["main"](save(tiny("llama")), "lighthouse", steps=4)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 4
    assert all(after < before for before, after in itertools.pairwise(losses))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_lora_gradients_are_the_dense_models(family, tiny, save, device, batch):
    source, ids, gradients = tiny(family), batch["input_ids"][:1], []
    for model in (nn.from_gguf(save(source), device=device), source.dense):
        torch.manual_seed(0)
        runpy.run_path(EXAMPLES / "lora.py")["add_lora"](model, rank=2)
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for parameter in trained.values():
            parameter.data.normal_(0, 0.1)  # from zero, half of the gradients would be zero too
        model(ids, labels=ids).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in trained.items()})
    assert len(gradients[0]) == 8
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
