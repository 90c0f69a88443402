"""torch modules over packed weights, and transformers models made of them."""

from importlib.util import find_spec

from lowbit.nn.attention import register_attention
from lowbit.nn.comparing import Baseline, Comparison, compare
from lowbit.nn.gguf.export import to_gguf
from lowbit.nn.importance import collect_importance
from lowbit.nn.layers import Embedding, Experts, Linear
from lowbit.nn.loading import from_gguf
from lowbit.nn.models import dequantize_model, set_activations
from lowbit.nn.pretrained import from_pretrained, load_tokenizer
from lowbit.nn.quantizing import quantize_model

if find_spec("transformers"):
    from lowbit.nn import saving  # noqa: F401
    from lowbit.nn.caching.cache import PackedCache

    register_attention()

__all__ = [
    "Baseline",
    "Comparison",
    "Embedding",
    "Experts",
    "Linear",
    "PackedCache",
    "collect_importance",
    "compare",
    "dequantize_model",
    "from_gguf",
    "from_pretrained",
    "load_tokenizer",
    "quantize_model",
    "register_attention",
    "set_activations",
    "to_gguf",
]
