"""The tokenizer that a GGUF file holds."""

import os
from pathlib import Path
from typing import Any

from lowbit.io import load_gguf


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer that a GGUF file holds."""
    from transformers import AutoTokenizer

    weights = load_gguf(path)
    if "tokenizer.ggml.tokens" not in weights.metadata:
        raise ValueError(f"{path}: the file holds no tokenizer.")
    return AutoTokenizer.from_pretrained(Path(path).parent, gguf_file=Path(path).name)
