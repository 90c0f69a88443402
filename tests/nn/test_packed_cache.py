"""`PackedCache` is an exact cache of rounded numbers, on every route through a model."""

import copy
import pickle

import pytest
import torch
import transformers
from test_generate import DETAILS, ordinary, spying
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from lowbit import nn
from lowbit.nn.caching import cache as caching
from lowbit.nn.caching import pool

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SINKS = WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1}
COLUMN_BYTES = 64 * 32 * (8.5 + 4.5) / 8  # of one sequence and layer, in q8_0 and q4_0


def make(kind="llama", device="cpu", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | HEADS | {"initializer_range": 0.1} | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


def tokens(batch, length, device="cpu"):
    return torch.randint(1, 96, (batch, length), generator=torch.Generator().manual_seed(length)).to(device)


def packed(model, **options):
    """On the CPU, emulated kernels start sooner than XLA compiles."""
    return nn.PackedCache(model.config, backend=None if model.device.type == "cuda" else "metal", **options)


class Rounding(DynamicCache):
    def update(self, keys, values, *arguments, **named):
        ops = pytest.importorskip("lowbit.triton_kernels" if keys.is_cuda else "lowbit.metal_kernels")
        keys, values = (ops.dequantize(ops.quantize(x, name)) for x, name in ((keys, "q8_0"), (values, "q4_0")))
        return super().update(keys, values, *arguments, **named)


@torch.no_grad()
def test_a_dense_model_sees_the_formats_own_numbers_across_pages_and_windows():
    model, ids = make("gemma2", **WINDOWED), tokens(2, 128)
    ours, theirs = nn.PackedCache(model.config, rotate=False), Rounding(config=model.config)
    for chunk in ids.split([63, 1, 1, 63], dim=1):
        assert torch.equal(model(chunk, past_key_values=ours).logits, model(chunk, past_key_values=theirs).logits)


@pytest.mark.parametrize(("kind", "changes"), [("gemma2", WINDOWED), ("gpt_oss", SINKS)])
def test_the_fast_path_is_the_ordinary_one_and_its_cache_serves_the_next_turn(kind, changes, device, monkeypatch):
    monkeypatch.setattr(caching, "FEWEST_COLUMNS", 1)
    model = nn.quantize_model(make(kind, device, **changes), "q8_0", backend="triton" if device == "cuda" else "metal")

    def turns():
        cache, ids, logits = packed(model, keys="float16", values="float16"), tokens(2, 0, device), ()
        for length, new_tokens in (62, 5), (59, 5):  # the steps take a new page, and then need a wider table
            ids = torch.cat([ids, tokens(2, length, device)], dim=1)
            mask = torch.ones_like(ids)
            mask[0, :3] = 0
            result = model.generate(
                ids, attention_mask=mask, past_key_values=cache, max_new_tokens=new_tokens, **DETAILS
            )
            ids, logits = result.sequences, logits + result.logits
            assert cache.get_seq_length() == ids.shape[1] - 1
        return logits

    with spying() as taken:
        ours = turns()
    with ordinary():
        torch.testing.assert_close(ours, turns(), rtol=5e-3, atol=5e-3)
    assert taken == [True, True]


def test_a_dense_model_that_lowbit_loads_takes_the_fast_path(device, tmp_path, monkeypatch):
    monkeypatch.setattr("lowbit.nn.decoding.fused._backend", lambda _: None if device == "cuda" else "metal")
    make().save_pretrained(tmp_path)
    model = nn.from_pretrained(tmp_path, device=device)

    def logits():
        cache = packed(model, keys="float16", values="float16")
        return model.generate(tokens(1, 3, device), past_key_values=cache, max_new_tokens=2, **DETAILS).logits

    with spying() as taken:
        ours = logits()
    with ordinary():
        torch.testing.assert_close(ours, logits(), rtol=5e-3, atol=5e-3)
    assert taken == [True]


def test_the_fast_path_stops_with_the_cache_at_its_last_token(device):
    model = nn.quantize_model(make(device=device), "q8_0", backend="triton" if device == "cuda" else "metal")
    ids, cache = tokens(1, 6, device), packed(model)
    with ordinary():
        expected = model.generate(ids, past_key_values=copy.deepcopy(cache), max_new_tokens=6, eos_token_id=None)
    ours = model.generate(ids, past_key_values=cache, max_new_tokens=20, eos_token_id=int(expected[0, -1]))
    assert torch.equal(ours, expected[:, : ours.shape[1]])
    assert cache.get_seq_length() == ours.shape[1] - 1


@torch.no_grad()
def test_it_grows_in_place_by_the_formats_bits_and_a_window_stays_small(device):
    full, sliding = (make("mistral", device, sliding_window=window) for window in (None, 5))
    caches, addresses = [packed(model) for model in (full, sliding)], set()
    for _ in range(6):
        for model, cache in zip((full, sliding), caches):
            model(tokens(1, 64, device), past_key_values=cache)
        addresses.add(caches[0].layers[0].pool.keys.data_ptr())
    assert len(addresses) == 1
    assert [cache.nbytes / COLUMN_BYTES for cache in caches] == [12, 4]


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_searches_that_reorder_or_crop_it_match_an_exact_cache(options):
    model, ids = make("gemma2", **WINDOWED), tokens(1, 31).repeat(1, 2)
    ours, theirs = (
        model.generate(ids, past_key_values=cache, max_new_tokens=6, eos_token_id=None, **options)
        for cache in (packed(model, rotate=False), Rounding(config=model.config))
    )
    assert torch.equal(ours, theirs)


@torch.no_grad()
def test_copies_are_independent_and_of_a_known_version(device, monkeypatch):
    model, ids = make(device=device), tokens(1, 64, device)
    with torch.inference_mode():
        model(ids[:, :63], past_key_values=(cache := packed(model)))
    stored, twice = pickle.dumps(cache), copy.deepcopy(cache)
    twice.batch_repeat_interleave(2)
    both = model(torch.cat([ids[:, 63:], ids[:, :1]]), past_key_values=twice).logits
    for row, each, token in zip(both, (cache, pickle.loads(stored)), (ids[:, 63:], ids[:, :1])):
        torch.testing.assert_close(row, model(token, past_key_values=each).logits[0], rtol=0, atol=2e-2)
    monkeypatch.setattr(pool, "LAYOUT_VERSION", 0)
    with pytest.raises(ValueError, match="version 1, which needs a newer lowbit"):
        pickle.loads(stored)


def test_it_refuses_what_it_cannot_do():
    model = make("mistral", sliding_window=5)
    with pytest.raises(ValueError, match="keys is 'q4_k', but must be one of q8_0"):
        nn.PackedCache(model.config, "q4_k")
    with pytest.raises(TypeError, match="must be a model's"):
        nn.PackedCache(model)
    with pytest.raises(ValueError, match="has an encoder"):
        nn.PackedCache(transformers.T5Config())
    with pytest.raises(ValueError, match="only the keys and values of full or sliding attention"):
        nn.PackedCache(AutoConfig.for_model("qwen3_next"))
    with pytest.raises(RuntimeError, match="no gradient passes"):
        model(tokens(1, 2), past_key_values=packed(model))
    with torch.no_grad():
        with pytest.raises(ValueError, match="a head has 80 channels"):
            make(head_dim=80)(tokens(1, 2), past_key_values=packed(model))
        model(tokens(1, 75), past_key_values=(cache := packed(model)))
        with pytest.raises(ValueError, match="holds 1 sequences on cpu, but got 2"):
            model(tokens(2, 1), past_key_values=cache)
        with pytest.raises(RuntimeError, match="their window has been freed"):
            cache.crop(-20)
        cache.reset()
        model(tokens(2, 1), past_key_values=cache)
