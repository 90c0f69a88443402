"""Describes a transformers tokenizer in GGUF's keys, so that llama.cpp gives its ids and stops where it should."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.arrays import describe
from lowbit.io import Weights, load_gguf
from lowbit.nn.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from lowbit.nn.gguf.tokenizer import SPACE, build_tokenizer, dropping_missing_bytes, is_phi3
from lowbit.nn.gguf.vocabulary import TokenType, Vocabulary

Keys = dict[str, Any]

_PREFIX = "tokenizer.ggml."
# The known pre-tokenizers all cut this differently. Unicode normalisation, which llama.cpp lacks, leaves it unchanged.
_PROBE = (
    "Hello world, it's I'LL we'Re camelCase HTTPServer x1 1 22 333 4444 1234567 3.14  7   8 a+b=c `q` $5 <x> |y| ^~ "
    "(see) a/b.\n/c ...\n\n\nend;\r\n\tif (x) {\n        return_value  \n}   naïve Привет 你好，世界。 かなカナ 한국어 "
    "नमस्ते ١٢٣ ½ \U0001f999\U0001f680 #tag -flag  "
)
_PHI3_MARKERS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_GEMMA4_VISIBLE = re.compile(r"<\|(channel|tool_call|tool_response|\"\|)>|<(channel|tool_call|tool_response)\|>")


def tokenizer_keys(source: Any, size: int, architecture: str, name: str) -> Keys:
    """`source` is a tokenizer, a GGUF file, a folder or a Hub id. `size` is the embedding's, and `name` the model's."""
    if isinstance(source, str | os.PathLike):
        if Path(source).is_file():
            kept = ("tokenizer.", "general.name")
            return _padded({key: v for key, v in load_gguf(source).metadata.items() if key.startswith(kept)}, size)
        source = pretrained_tokenizer(source)
    if not hasattr(source, "backend_tokenizer"):
        raise TypeError(
            f"tokenizer is {describe(source)}, but must be a path or a tokenizer of the tokenizers library."
        )
    model = json.loads(source.backend_tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise ValueError(f"the tokenizer is of type {model['type']}, but must be byte-level or SentencePiece BPE.")
    shared, name = _shared_keys(source, model, size, architecture), _safe_name(name, source)
    expected = source(_PROBE)["input_ids"]
    for kind in (_sentencepiece_kinds if model["byte_fallback"] else _byte_level_kinds)(source, model, architecture):
        keys = _padded({_PREFIX + key: value for key, value in (shared | kind).items()}, size)
        keys |= _template_keys(source.chat_template) | ({"general.name": name} if name else {})
        if build_tokenizer(_as_file(keys))(_PROBE)["input_ids"] == expected:
            return keys
    raise ValueError("the tokenizer cuts text unlike any of llama.cpp's that lowbit knows, so its ids would change.")


def with_stops(keys: Keys, stop_ids: list[int]) -> Keys:
    """llama.cpp knows some stop tokens by their text, and has three keys for others."""
    keys = dict(keys)
    free = [name for role in ("eos", "eot", "eom") if (name := f"{_PREFIX}{role}_token_id") not in keys]
    if not (tokens := keys.get(_PREFIX + "tokens")):
        return keys
    for index in stop_ids:
        if not 0 <= index < len(tokens):
            raise ValueError(f"the stop id {index} is outside the vocabulary of {len(tokens)}.")
        if f"{_PREFIX}eos_token_id" not in keys or index not in Vocabulary(_as_file(keys)).stop_ids:
            if not free:
                raise ValueError(f"the model stops at the ids {stop_ids}, but GGUF has no key left for {index}.")
            keys[free.pop(0)] = index
    return keys


def _as_file(keys: Keys) -> Weights:
    return Weights(Path("the tokenizer"), {}, keys)


def pretrained_tokenizer(source: Any, revision: str | None = None) -> Any:
    """AutoTokenizer would put its class's rules in the place of those in tokenizer.json, which the model learnt."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.utils import has_file

    if Path(source).is_dir() and not any(Path(source).glob("tokenizer*")):
        raise ValueError(f"{source} holds no tokenizer. Save the original model's there, or pass it as tokenizer=.")
    kind = PreTrainedTokenizerFast if has_file(source, "tokenizer.json", revision=revision) else AutoTokenizer
    return kind.from_pretrained(source, revision=revision)


def _safe_name(name: str, tokenizer: Any) -> str:
    """llama.cpp gives Phi-3's markers their rule for white space by the name, and then fails without Phi-3's tokens."""
    markers = tokenizer.added_tokens_decoder.values()
    if any(token.rstrip for token in markers) and {token.content for token in markers} >= _PHI3_MARKERS:
        return name if is_phi3(name) else f"{name} (Phi-3)".strip()
    return "" if is_phi3(name) else name


def _shared_keys(tokenizer: Any, model: Keys, size: int, architecture: str) -> Keys:
    texts = {index: text for text, index in model["vocab"].items()}
    is_byte = re.compile("<0x[0-9A-F]{2}>").fullmatch if model["byte_fallback"] else lambda text: False
    types = {index: TokenType.BYTE if is_byte(text) else TokenType.NORMAL for index, text in texts.items()}
    for index, token in tokenizer.added_tokens_decoder.items():
        if index >= size:  # as Gemma 3's image token is in the models that take no images
            continue
        text = token.content
        is_visible = architecture == "gemma4" and _GEMMA4_VISIBLE.fullmatch(text)  # the chat's parser must see these
        if (token.special or _LOOKS_SPECIAL.fullmatch(text)) and not is_visible:
            texts[index], types[index] = text, TokenType.UNKNOWN if text == model["unk_token"] else TokenType.CONTROL
        elif types.get(index) != TokenType.BYTE:
            texts[index], types[index] = (
                text if architecture == "gemma4" else text.replace(SPACE, " "),
                TokenType.USER_DEFINED,
            )
    ids, framed = range(max(texts) + 1), tokenizer("")["input_ids"]
    roles = {"bos": tokenizer.bos_token_id, "eos": tokenizer.eos_token_id, "padding": tokenizer.pad_token_id}
    roles["unknown"] = model["vocab"].get(model["unk_token"], tokenizer.unk_token_id)
    add_bos = bool(framed) and tokenizer("a")["input_ids"][0] == framed[0]
    roles |= {"bos": framed[0]} if add_bos else {}
    return {f"{role}_token_id": index for role, index in roles.items() if index is not None} | {
        "tokens": [texts.get(index, f"[PAD{index}]") for index in ids],
        "token_type": [types.get(index, TokenType.UNUSED).value for index in ids],
        "add_bos_token": add_bos,
        "add_eos_token": len(framed) > add_bos,
    }


def _byte_level_kinds(tokenizer: Any, model: Keys, architecture: str) -> Iterator[Keys]:
    """The pre-tokenizers that cut the probe as this one does. Equal ids alone could be a small vocabulary's luck."""
    from tokenizers.pre_tokenizers import Sequence

    def cuts(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    expected, names = cuts(tokenizer.backend_tokenizer.pre_tokenizer), dict[PreTokenizer, str]()
    dropping = dropping_missing_bytes(model["vocab"])  # as a tokenizer from `load_tokenizer` does
    for name, rules in PRE_TOKENIZERS.items():
        names.setdefault(rules, name)
    for rules in sorted(names, key=lambda rules: rules.whole_words != model["ignore_merges"]):
        if expected in (cuts(Sequence(rules.steps())), cuts(Sequence([*rules.steps(), *dropping]))):
            yield {"model": "gpt2", "pre": names[rules], "merges": [" ".join(pair) for pair in model["merges"]]}


def _sentencepiece_kinds(tokenizer: Any, model: Keys, architecture: str) -> Iterator[Keys]:
    """A piece's score follows from the rank of its first merge. In some vocabularies all runs of spaces tie."""
    if architecture == "gemma4":
        yield {"model": "gemma4", "merges": [" ".join(pair) for pair in model["merges"]], "add_space_prefix": False}
    ranks: dict[str, int] = {}
    for pair in model["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    runs = [piece for piece in ranks if not piece.strip(SPACE)]
    texts = {index: text for text, index in model["vocab"].items()}
    for tied in ({}, dict.fromkeys(runs, max(map(ranks.__getitem__, runs), default=0))):
        ranked = ranks | tied
        scores = [-float(ranked.get(texts.get(index, ""), len(ranks))) for index in range(max(texts) + 1)]
        for prefix in (True, False):
            yield {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _template_keys(templates: str | dict[str, str] | None) -> Keys:
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    keys: Keys = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})


def _padded(keys: Keys, size: int) -> Keys:
    """llama.cpp wants a token for each row of the embedding."""
    if not (tokens := list(keys.get(_PREFIX + "tokens", ()))):
        return keys
    if len(tokens) > size:
        raise ValueError(f"the tokenizer has {len(tokens):,} tokens, but the model's embedding has {size:,} rows.")
    padded = {_PREFIX + "tokens": [*tokens, *(f"[PAD{index}]" for index in range(len(tokens), size))]}
    for name, filler in ((_PREFIX + "token_type", TokenType.UNUSED.value), (_PREFIX + "scores", -1e9)):
        if name in keys:
            padded[name] = [*np.asarray(keys[name]).tolist(), *[filler] * (size - len(keys[name]))]
    return keys | padded
