import pytest
import torch
from torch.nn import functional

from lowbit import nn

IDS = torch.arange(1, 14) * 7


def test_compare_over_windows(tiny, device):
    model, baseline = tiny("llama").dense.train(), tiny("qwen3").dense
    result = nn.compare(model, baseline, IDS, context=6)  # the 13th token is alone in its window
    assert (model.training, baseline.training) == (True, False)

    windows = IDS[:12].view(2, 6).to(device)
    ours, theirs = model(windows, labels=windows), baseline(windows, labels=windows)
    log_q, log_p = (output.logits[:, :-1].log_softmax(-1) for output in (ours, theirs))
    divergence = functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)
    expected = [divergence.mean(), divergence.max(), ours.loss.exp(), theirs.loss.exp()]
    expected.append((log_q.argmax(-1) == log_p.argmax(-1)).float().mean())
    assert list(vars(result).values()) == pytest.approx([*(value.item() for value in expected), 10], rel=1e-4)


def test_a_baseline_runs_once_and_gives_what_compare_gives(tiny):
    dense, others, calls = tiny("qwen3").dense, [tiny("llama").dense, tiny("qwen2").dense], []
    expected = [nn.compare(model, dense, IDS, context=6) for model in others]
    dense.register_forward_hook(lambda *_: calls.append(1))
    baseline = nn.Baseline(dense, IDS, context=6)
    assert [baseline.compare(model) for model in others] == expected
    assert len(calls) == 2


def test_text_goes_through_the_files_own_tokenizer(tiny, save, device):
    source = tiny("llama")
    tokens = source.metadata["tokenizer.ggml.tokens"]
    model = nn.from_gguf(save(source), device=device)
    result = nn.compare(model, source.dense, "cabdab")
    ids = torch.tensor([tokens.index(token) for token in ("c", "ab", "d", "ab")])
    assert result == nn.compare(model, source.dense, ids)
    assert (result.tokens, result.top1_agreement) == (3, 1)
    assert result.kl_divergence < 1e-9


def test_importance_is_the_mean_square_of_a_layers_input(tiny, device):
    model = tiny("qwen3").dense
    importance = nn.collect_importance(model, IDS, context=7)
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(IDS.to(device)))
    torch.testing.assert_close(importance["model.layers.0.self_attn.k_proj"], x.square().mean(0).cpu())
    assert len(importance) == 2 * 7 + 1
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("words", ValueError, "pass tokenizer= or token ids"),
        (IDS[:1], ValueError, "needs at least 2"),
        (IDS + 50, ValueError, "outside the model's vocabulary of 96"),
        (IDS.float(), TypeError, "must be a string, or token ids"),
    ],
)
def test_bad_text(text, error, message, tiny):
    model = tiny("llama").dense
    with pytest.raises(error, match=message):
        nn.compare(model, model, text)


def test_bad_models(tiny):
    model, small = tiny("llama").dense, tiny("llama").dense
    small.resize_token_embeddings(64)
    with pytest.raises(ValueError, match="outside the model's vocabulary of 64"):
        nn.compare(model, small, IDS)
    with pytest.raises(ValueError, match="model has 96 logits, but baseline has 64"):
        nn.compare(model, small, IDS[:4])
    with pytest.raises(TypeError, match="baseline is a str, but must be a transformers causal language model"):
        nn.compare(model, "gpt2", IDS)
    with pytest.raises(TypeError, match="collect_importance: model is a Linear"):
        nn.collect_importance(torch.nn.Linear(2, 2), IDS)


def test_if_the_text_starts_with_bos_so_does_every_window(tiny, save):
    source, windows = tiny("llama", packed=False), []
    path = save(source._replace(metadata=source.metadata | {"tokenizer.ggml.add_bos_token": True}))
    model = nn.from_gguf(path)
    model.register_forward_pre_hook(lambda _, inputs: windows.extend(inputs[0].tolist()))
    for text in ("abxyabxyab", "<pad>abxyabxyab", torch.tensor([0, 1, 2, 1, 2, 1])):
        assert nn.compare(model, source.dense, text, context=3).tokens == 5
    assert windows == [[0, 1, 2], [0, 1, 2], [0, 1]] * 3
