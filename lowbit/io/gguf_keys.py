"""The types that llama.cpp demands of the metadata that it reads. It refuses a file in which a key has another."""

import re

_STRINGS = r"general\.(architecture|name)|tokenizer\.(ggml\.(model|pre|tokens|merges)|chat_template(\..*)?)"
# These follow "<architecture>." or "tokenizer.ggml.", and are known by their last words.
_ENDINGS = {
    "str": r"rope\.scaling\.type",
    "bool": r"add_\w+_token|add_space_prefix|remove_extra_whitespaces|causal|finetuned|expert_weights_norm"
    r"|use_parallel_residual",
    "float32": r"scores|epsilon|freq_base(_swa)?|softcapping|scale|scale_linear|factor|multiplier|beta_fast|beta_slow"
    r"|scaling\.alpha|clamp_kqv|max_alibi_bias",
    "int32": r"token_type|suppress_tokens|dimension_sections",
    "uint32": r"(count|length)(_kv|_swa|_mla|_out)?|token_id|size|rank|sliding_window(_pattern)?|pooling_type"
    r"|gating_func|nextn_predict_layers|full_attention_interval",
}


def demanded_type(key: str, architecture: object) -> str | None:
    """A dtype's name or "str", of the value or of its items. None if any type will do."""
    if re.fullmatch(_STRINGS, key):
        return "str"
    if not key.startswith((f"{architecture}.", "tokenizer.ggml.")):
        return None
    return next((kind for kind, ending in _ENDINGS.items() if re.search(rf"[._]({ending})\Z", key)), None)
