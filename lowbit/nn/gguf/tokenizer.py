"""Builds the tokenizer of a GGUF file with the `tokenizers` library, so that it gives llama.cpp's ids."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from lowbit.io import Weights
from lowbit.nn.gguf.metadata import Metadata
from lowbit.nn.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from lowbit.nn.gguf.vocabulary import TokenType, Vocabulary

SPACE = "▁"  # SentencePiece's
_MARKERS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_ATTRIBUTES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_MAX_PIECE_LENGTH = 2**10  # the search for a piece's merges is quadratic; real pieces have at most 48 characters


def build_tokenizer(weights: Weights) -> Any:
    from transformers import PreTrainedTokenizerFast

    vocabulary = Vocabulary(weights)
    metadata = vocabulary.metadata
    if not vocabulary.tokens:
        raise metadata.error("the file holds no tokenizer.")
    if len(vocabulary.ids) < len(vocabulary.tokens):
        repeated = next(text for index, text in enumerate(vocabulary.tokens) if vocabulary.ids[text] != index)
        raise metadata.error(f"the vocabulary has the token {repeated!r:.100} twice.")

    if metadata.text("model") == "llama":
        backend, add_bos = _sentencepiece(vocabulary), True
    elif metadata.text("model") == "gpt2":
        rules = _pre_tokenizer(metadata)
        backend, add_bos = _byte_level(vocabulary, rules), rules.add_bos
    elif metadata.text("model") == "gemma4":
        backend, add_bos = _gemma4(vocabulary), True
    else:
        raise metadata.wrong("model", "llama (SentencePiece), gpt2 (byte-level BPE) or gemma4")
    add_bos = metadata.flag("add_bos_token", add_bos) or metadata.text("model") == "gemma4"
    _add_markers(backend, vocabulary)
    backend.post_processor = _framing(vocabulary, add_bos, metadata.flag("add_eos_token", False))

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left")
    # Given to the constructor, an ordinary token would become a marker, and be cut out of the words that contain it.
    for role, attribute in _ATTRIBUTES.items():
        index = vocabulary.roles.get(role)
        if index is not None and (
            vocabulary.types[index] in _MARKERS or metadata.value(f"{role}_token_id", -1) == index
        ):
            setattr(tokenizer, attribute, vocabulary.tokens[index])
    tokenizer.chat_template = _chat_templates(Metadata(weights), tokenizer.bos_token if add_bos else None)
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    unknown = vocabulary.tokens[vocabulary.roles["unknown"]]
    backend = Tokenizer(models.BPE(vocabulary.ids, _merges_by_score(vocabulary), unk_token=unknown, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.metadata.flag("add_space_prefix", True):  # at the start, and after each marker
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _gemma4(vocabulary: Vocabulary) -> Any:
    """SentencePiece's spelling with listed merges, of which none crosses the end of a line."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    backend = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids = vocabulary.ids
    pairs = (merge.partition(" ") for merge in dict.fromkeys(vocabulary.metadata.items("merges", (str,))))
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score, and the leftmost in a tie.

    Ranks cannot tie, so tied pieces go by id, which is the order that they were learnt in. In a run of spaces, where
    all scores tie, the longest left half goes first: that grows the run from its left end.
    """
    ids, scores, ranked = vocabulary.ids, vocabulary.per_token("scores", (float, int), 0.0), []
    for piece, index in ids.items():
        if len(piece) > _MAX_PIECE_LENGTH:
            raise vocabulary.metadata.error(
                f"token {index} is longer than the limit of {_MAX_PIECE_LENGTH} characters."
            )
        order = index if piece.strip(piece[0]) else -1
        cuts = (cut for cut in range(1, len(piece)) if piece[:cut] in ids and piece[cut:] in ids)
        ranked += [(-scores[index], order, -cut, piece[:cut], piece[cut:]) for cut in cuts]
    return [merge[-2:] for merge in sorted(ranked)]


def _pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.text("pre", "")
    if not name:
        warnings.warn(
            f"{metadata.weights.path}: the file names no pre-tokenizer, so it gets llama.cpp's default, "
            "which may not be the model's. Convert the model again.",
            stacklevel=4,
        )
    elif name not in PRE_TOKENIZERS:
        raise metadata.error(f"lowbit does not know the pre-tokenizer {name!r:.100} (tokenizer.ggml.pre).")
    return PRE_TOKENIZERS[name or "default"]


def _byte_level(vocabulary: Vocabulary, rules: PreTokenizer) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    ids, steps = vocabulary.ids, rules.steps()
    backend = Tokenizer(models.BPE(ids, _listed_merges(vocabulary), ignore_merges=rules.whole_words))
    spelling = steps[-1]
    alphabet = set(spelling.alphabet())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, *dropping_missing_bytes(ids)])

    # A marker is stored as plain text, and one such as DeepSeek's "ü" would be decoded as if it spelt a byte.
    respelt = [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), spelling.pre_tokenize_str(text)[0][0])
        for text in _markers(vocabulary)
        if not text.isascii() and alphabet.issuperset(text)
    ]
    backend.decoder = decoders.Sequence([*respelt, decoders.ByteLevel()])
    return backend


def dropping_missing_bytes(tokens: Iterable[str]) -> list[Any]:
    """The pre-tokenizer's last step, if it needs one. llama.cpp drops such a byte, and merges nothing across it."""
    from tokenizers import Regex, pre_tokenizers

    missing = "".join(sorted(set(pre_tokenizers.ByteLevel.alphabet()).difference(tokens)))
    return [pre_tokenizers.Split(Regex(f"[{re.escape(missing)}]"), "removed")] if missing else []


def _markers(vocabulary: Vocabulary) -> dict[str, int]:
    """The tokens that are cut out of the text before anything else, with their types."""
    return {text: kind for text, kind in zip(vocabulary.tokens, vocabulary.types) if kind in _MARKERS}


def is_phi3(name: str) -> bool:
    """llama.cpp knows Phi-3, whose markers swallow the white space after them, by its name."""
    return bool(re.search("phi-?3", name.lower()))


def _add_markers(backend: Any, vocabulary: Vocabulary) -> None:
    from tokenizers import AddedToken

    strips = is_phi3(Metadata(vocabulary.metadata.weights).text("general.name", ""))
    backend.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in _markers(vocabulary).items()
        ]
    )


def _framing(vocabulary: Vocabulary, add_bos: bool, add_eos: bool) -> Any:
    from tokenizers.processors import TemplateProcessing

    before, after = ["bos"] * add_bos, ["eos"] * add_eos
    if missing := [role for role in before + after if role not in vocabulary.roles]:
        raise vocabulary.metadata.error(f"the tokenizer adds a {missing[0]} token, but the vocabulary has none.")
    ids = {role: vocabulary.roles[role] for role in before + after}
    return TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": role, "ids": [id], "tokens": [vocabulary.tokens[id]]} for role, id in ids.items()],
    )


def _chat_templates(metadata: Metadata, bos: str | None) -> str | dict[str, str] | None:
    """llama.cpp starts a chat with one `bos`, whether the template has it or not. transformers adds none of its own."""
    templates = {}
    for key in metadata.weights.metadata:
        if named := re.fullmatch(r"tokenizer\.chat_template(?:\.(.*))?", key, re.DOTALL):
            name, template = named[1] or "default", metadata.text(key)
            if not re.fullmatch(r"[\w-]+", name):  # `save_pretrained` makes it a file's name
                raise metadata.error(f"the chat template's name {name!r:.100} must be letters, digits, _ and -.")
            lacks_bos = bos is not None and "bos_token" not in template and bos not in template
            templates[name] = "{{ bos_token }}{# as llama.cpp adds #}\n" * lacks_bos + template
    return templates.get("default") if templates.keys() <= {"default"} else templates
