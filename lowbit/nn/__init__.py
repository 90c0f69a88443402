"""torch modules over packed weights, and transformers models made of them."""

from lowbit.nn.attention import register_attention
from lowbit.nn.comparing import Baseline, Comparison, compare
from lowbit.nn.importance import collect_importance
from lowbit.nn.layers import Embedding, Experts, Linear
from lowbit.nn.loading import from_gguf
from lowbit.nn.quantizing import quantize_model
from lowbit.nn.tokenizer import load_tokenizer

__all__ = [
    "Baseline",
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
