"""torch modules over packed weights, and transformers models made of them."""

from lowbit.nn.attention import register_attention
from lowbit.nn.layers import Embedding, Experts, Linear
from lowbit.nn.loading import from_gguf, load_tokenizer
from lowbit.nn.measuring import Comparison, collect_importance, compare
from lowbit.nn.quantizing import quantize_model

__all__ = [
    "Comparison",
    "Embedding",
    "Experts",
    "Linear",
    "collect_importance",
    "compare",
    "from_gguf",
    "load_tokenizer",
    "quantize_model",
    "register_attention",
]
