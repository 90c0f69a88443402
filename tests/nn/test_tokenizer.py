"""The expected ids and cuts are llama.cpp's, for the same files and texts."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

import lowbit
from lowbit.nn import load_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
SPELLING = ByteLevel(add_prefix_space=False, use_regex=False)


def spelt(text):
    return SPELLING.pre_tokenize_str(text)[0][0]


def bpe(merges=("a b",), added=(), without="", **keys):
    """The bytes, a token for each merge, <bos>, <eos>, and then `added` as (text, type)."""
    ordinary = [*sorted(set(ByteLevel.alphabet()) - set(without)), *dict.fromkeys(m.replace(" ", "") for m in merges)]
    tokens = dict.fromkeys(ordinary, NORMAL) | {"<bos>": CONTROL, "<eos>": CONTROL} | dict(added)
    listed = {"tokens": list(tokens), "token_type": list(tokens.values()), "merges": list(merges)}
    ids = {"bos_token_id": len(ordinary), "eos_token_id": len(ordinary) + 1}
    return {"model": "gpt2", "pre": "gpt-2"} | listed | ids | keys


def sentencepiece(pieces, added=(), **keys):
    """<unk>, <s>, </s>, the bytes, `pieces` with their scores, and then `added`."""
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokens |= dict.fromkeys(pieces, NORMAL) | dict(added)
    scores = [float(pieces.get(token, 0)) for token in tokens]
    return {"model": "llama", "tokens": list(tokens), "token_type": list(tokens.values()), "scores": scores} | keys


def write(folder, vocabulary, others=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items() if value is not None}
    lowbit.save_gguf(folder / "a.gguf", {}, {"general.architecture": "llama"} | metadata | (others or {}))
    return folder / "a.gguf"


PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁abc": -1}
SPACE_RUNS = {"▁" * length: -1e9 for length in (2, 4, 3)}
CASES = {
    "a marker outside ASCII": (bpe(added=[("<｜User｜>", CONTROL)]), "<｜User｜>ab", ["<｜User｜>", "ab"]),
    "the longest marker": (bpe(added=[("  ", USER_DEFINED), ("   ", USER_DEFINED)]), " " * 5, ["   ", "  "]),
    "a marker known by its text": (bpe(added=[("<|im_end|>", NORMAL)]), "a<|im_end|>", ["a", "<|im_end|>"]),
    "Llama 3's BOS": (bpe(pre="llama-bpe"), "ab", ["<bos>", "ab"]),
    "no BOS after all": (bpe(pre="llama-bpe", add_bos_token=False, add_eos_token=True), "ab", ["ab", "<eos>"]),
    "a whole word": (bpe(added=[("abc", NORMAL)], pre="llama-bpe"), "abc", ["<bos>", "abc"]),
    "only merges": (bpe(added=[("abc", NORMAL)]), "abc", ["ab", "c"]),
    "a repeated merge": (bpe(["a b", "b c", "a b"]), "abc", ["ab", "c"]),
    "a missing byte": (bpe(["! !"], without=spelt("\4")), "!\4!", ["!", "!"]),
    "an ordinary token as EOS": (bpe(["b c", "a b"], eos_token_id=257), "abc", ["a", "bc"]),
    "no normalisation": (bpe(), "e\u0301", ["e", *spelt("\u0301")]),
    "a token that is not UTF-8": (bpe(added=[("\udcff", NORMAL), ("", NORMAL)]), "ab", ["ab"]),
    "the best score": (sentencepiece(PIECES), "abc cabc", ["<s>", "▁abc", "▁", "c", "a", "bc"]),
    "a space after a marker": (sentencepiece(PIECES), " a</s>a", ["<s>", "▁", "▁a", "</s>", "▁a"]),
    "no space in front": (sentencepiece(PIECES, add_space_prefix=False), "ab</s>a", ["<s>", "ab", "</s>", "a"]),
    "tied runs of spaces": (sentencepiece(PIECES | SPACE_RUNS), " " * 5, ["<s>", "▁▁▁▁", "▁▁"]),
    "bytes": (sentencepiece(PIECES, add_bos_token=False), "é", ["▁", "<0xC3>", "<0xA9>"]),
    "nothing": (sentencepiece(PIECES), "", ["<s>"]),
}


@pytest.mark.parametrize("case", CASES)
def test_ids_are_llama_cpps(case, tmp_path):
    vocabulary, text, expected = CASES[case]
    tokenizer = load_tokenizer(write(tmp_path, vocabulary))
    assert tokenizer(text).input_ids == [vocabulary["tokens"].index(token) for token in expected]
    assert len(tokenizer) == len(vocabulary["tokens"])


SAMPLE = "We'LL payHTTPs  $12345.6½!\n\n 1 e\u0301Éa's/\n`=(日本の한。\u3000x\r\n\t "
CUTS = json.loads(Path(__file__).with_name("llama_cpp_cuts.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", CUTS)
def test_a_pre_tokenizer_cuts_where_llama_cpps_does(name, tmp_path):
    """The file has the sample with a bar at each cut."""
    backend = load_tokenizer(write(tmp_path, bpe(pre=name))).backend_tokenizer
    assert (
        "|".join(SAMPLE[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(SAMPLE)) == CUTS[name]
    )


@pytest.fixture(scope="module", params=["bpe", "sentencepiece"])
def loaded_and_saved(request, tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("tokenizer"), {"sentencepiece": sentencepiece(PIECES | SPACE_RUNS)}
    kinds["bpe"] = bpe(added=[("ü", USER_DEFINED)], pre="llama-bpe")
    tokenizer = load_tokenizer(write(folder, kinds[request.param]))
    tokenizer.save_pretrained(folder)
    return tokenizer, AutoTokenizer.from_pretrained(folder)


@given(st.text("abc ü.'\n1") | st.text(st.characters(codec="utf-8", exclude_characters="▁<")))
def test_any_text_decodes_to_itself_also_after_saving(loaded_and_saved, text):
    loaded, saved = loaded_and_saved
    ids = loaded(text).input_ids
    assert saved(text).input_ids == ids
    assert loaded.decode(ids, skip_special_tokens=True) == saved.decode(ids, skip_special_tokens=True) == text


def test_a_batch_is_padded_on_the_left(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, bpe(padding_token_id=258)))
    assert dict(tokenizer(["ab", "abab"], padding=True)) == {
        "input_ids": [[258, 256], [256, 256]],
        "attention_mask": [[0, 1], [1, 1]],
    }


CHAT = [{"role": "user", "content": "ab"}]


@pytest.mark.parametrize("start", ["", "  {% if true %}\n{% endif %}", "<bos>", "{{ bos_token }}"])
def test_a_chat_starts_with_one_bos(start, tmp_path):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content + eos_token }}"}
    tokenizer = load_tokenizer(write(tmp_path, bpe(pre="llama-bpe"), template))
    assert tokenizer.apply_chat_template(CHAT).input_ids == [257, 256, 258]


def test_named_chat_templates_are_kept_and_saved(tmp_path):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = load_tokenizer(write(tmp_path, bpe(), templates | {"tokenizer.chat_templates": ["tool_use"]}))
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert each.apply_chat_template(CHAT, tokenize=False) == "plain"
        assert each.apply_chat_template(CHAT, tools=[{"type": "function"}], tokenize=False) == "tools"


def test_a_file_without_a_pre_tokenizer_gets_the_default_and_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        tokenizer = load_tokenizer(write(tmp_path, bpe(["1 2", "3 4"], pre=None)))
    assert tokenizer.tokenize("1234") == ["12", "3", "4"]


@pytest.mark.parametrize(
    ("vocabulary", "others", "message"),
    [
        ({}, {}, "holds no tokenizer"),
        (bpe(pre="newest"), {}, "does not know the pre-tokenizer 'newest'"),
        (bpe(model="t5"), {}, "model is 't5', but must be llama"),
        (bpe(merges=()) | {"merges": None}, {}, "has no tokenizer.ggml.merges"),
        (bpe(token_type=[1, 1]), {}, "token_type is .* as long as the 259 tokens"),
        (bpe(tokens=["a", "a"]), {}, "has the token 'a' twice"),
        (bpe(tokens=["a"], add_bos_token=True), {}, "adds a bos token, but the vocabulary has none"),
        (sentencepiece({"a" * 2000: 0}), {}, "token 259 is longer than the limit"),
        (bpe(), {"tokenizer.chat_template.../x": ""}, "name '../x' must be letters"),
    ],
)
def test_a_bad_tokenizer_is_refused(vocabulary, others, message, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.gguf: .*{message}"):
        load_tokenizer(write(tmp_path, vocabulary, others))
