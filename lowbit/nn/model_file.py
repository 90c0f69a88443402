"""A GGUF file seen as a transformers checkpoint: a config, and tensors under the names of parameters."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange

from lowbit.arrays import FLOATS
from lowbit.io import load_gguf
from lowbit.nn.architectures import ARCHITECTURES, decoder_settings
from lowbit.nn.metadata import Metadata
from lowbit.nn.rope_settings import Rope
from lowbit.nn.vocabulary import Vocabulary
from lowbit.tensor import QuantizedTensor

Stored = QuantizedTensor | np.ndarray

_EMBEDDING, _ROPE_FREQS = "token_embd.weight", "rope_freqs.weight"
# Tensors that a file may hold as one, stacked by rows in this order.
_FUSED = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


class ModelFile:
    """Every fault of the file raises a ValueError that names it.

    Attributes:
        config: The transformers config. It holds all that the file says of the model, RoPE included.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import gguf

        self._weights = load_gguf(path)
        self._name = Metadata(self._weights).text("general.architecture")
        self._metadata = Metadata(self._weights, f"{self._name}.")
        self.error = self._metadata.error
        if self._name not in ARCHITECTURES:
            raise self.error(
                f"the architecture is {self._name!r:.100}, but must be one of {', '.join(ARCHITECTURES)}. "
                "lowbit.load_gguf reads the tensors of any architecture."
            )
        self._architecture, self._vocabulary = ARCHITECTURES[self._name], Vocabulary(self._weights)
        self._unread = set(self._weights)
        self.config = self._config()
        known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._name)
        self._names = gguf.TensorNameMap(known_as, self.config.num_hidden_layers)

    def empty_model(self, **options: Any) -> Any:
        """On the meta device, with a parameter for each tensor. `options` are those of `from_config`."""
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config, **options)
            if "output.bias" in self._weights:  # no config has a switch for it
                model.lm_head.bias = torch.nn.Parameter(torch.empty_like(model.lm_head.weight[:, 0]))
        banned = self._vocabulary.metadata.items("suppress_tokens", (int,), [])
        model.generation_config.suppress_tokens = [id for id in banned if 0 <= id < self.config.vocab_size] or None
        return model

    def tensor_name(self, parameter: str) -> str:
        """What the file calls a parameter such as "model.norm.weight". Tied parameters have the same name."""
        if parameter == "lm_head.weight" and self.config.tie_word_embeddings:
            return _EMBEDDING
        return self._names.get_name(parameter, try_suffixes=(".weight", ".bias"))

    def read(self, parameter: str, shape: Sequence[int]) -> Stored:
        """A parameter as transformers lays it out, still packed if it is a packed matrix. It may be read-only.

        Experts are read one projection at a time, as in "model.layers.0.mlp.experts.gate_proj.weight".
        """
        name, shape = self.tensor_name(parameter), tuple(shape)
        stored = self._part_of_fused(name, shape)
        if stored is None and name.endswith(".bias") and name not in self._weights:
            return np.zeros(shape, np.float32)  # transformers has one switch for several biases, and a file has none
        if stored is None:
            stored = self._tensor(name, shape)
        if self._architecture.adjacent_rope and name.split(".")[-2] in ("attn_q", "attn_k"):
            return _split_halves(stored, self.config.head_dim)
        if self._architecture.norm_offset and name.endswith("norm.weight"):
            return np.asarray(stored, np.float32) - self._architecture.norm_offset
        return stored

    def check_all_read(self) -> None:
        """A tensor that is left over would have changed the model."""
        if self._unread:
            raise self.error(
                f"tensor {min(self._unread)!r:.100} has no place in a {self._name} model "
                f"({len(self._unread)} such in all)."
            )

    def _config(self) -> Any:
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoConfig

        settings = decoder_settings(self._metadata)
        settings |= self._architecture.own_settings(self._metadata, settings) | self._token_settings()
        self._tensor(_EMBEDDING, (settings["vocab_size"], settings["hidden_size"]))
        if self._architecture.rope_freqs and _ROPE_FREQS in self._weights:
            divisors = np.asarray(self._tensor(_ROPE_FREQS, (settings["head_dim"] // 2,)), np.float32)
            if not np.all(np.isfinite(divisors) & (divisors > 0)):
                raise self.error(f"tensor {_ROPE_FREQS!r} must hold finite numbers above 0.")
            settings["rope_parameters"] = Rope.read(self._metadata).parameters(settings["head_dim"], divisors)
        try:
            config = AutoConfig.for_model(self._architecture.model_type, **settings)
        except (StrictDataclassError, ValueError) as error:
            raise self.error(f"transformers cannot build this model: {error.__cause__ or error}") from None
        config.name_or_path = str(self._weights.path.absolute())
        return config

    def _token_settings(self) -> dict[str, Any]:
        vocabulary, stop_ids = self._vocabulary, self._vocabulary.stop_ids
        shape = self._weights.entries[_EMBEDDING].shape if _EMBEDDING in self._weights else ()
        return {
            "vocab_size": max(*shape[:1], len(vocabulary.tokens), 1),
            "bos_token_id": vocabulary.roles.get("bos"),
            "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids or None,
            "pad_token_id": vocabulary.roles.get("padding"),
        }

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._weights:
            raise self.error(f"tensor {name!r} is missing.")
        stored, entry = self._weights[name], self._weights.entries[name]
        if entry.shape != shape:
            raise self.error(f"tensor {name!r} has shape {list(entry.shape)}, but the metadata makes it {list(shape)}.")
        if entry.format not in (*FLOATS, "float64") and not (isinstance(stored, QuantizedTensor) and len(shape) > 1):
            raise self.error(f"tensor {name!r} is {entry.format}, but must be floats or a packed matrix.")
        self._unread.discard(name)
        return stored

    def _part_of_fused(self, name: str, shape: tuple[int, ...]) -> Stored | None:
        kind = name.split(".")[-2]
        for fused_kind, kinds in _FUSED.items():
            if kind not in kinds or (fused := name.replace(kind, fused_kind)) not in self._weights:
                continue
            axis, config = max(len(shape) - 2, 0), self.config
            rows = [shape[axis]] * len(kinds)
            if fused_kind == "attn_qkv":
                heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
                rows = [count * config.head_dim for count in heads]
            whole = self._tensor(fused, (*shape[:axis], sum(rows), *shape[axis + 1 :]))
            data = whole.arrays["data"] if isinstance(whole, QuantizedTensor) else whole
            part = np.split(data, np.cumsum(rows[:-1]), axis)[kinds.index(kind)].copy()
            return QuantizedTensor.from_ggml(part, whole.format, shape) if isinstance(whole, QuantizedTensor) else part
        return None


def _split_halves(stored: Stored, head_dim: int) -> Stored:
    """From rows that rotate adjacent channels. A row is whole blocks, so packed rows can move too."""

    def reorder(rows: np.ndarray) -> np.ndarray:
        return rearrange(rows, "(head pair half) ... -> (head half pair) ...", pair=head_dim // 2, half=2)

    return stored.map(reorder) if isinstance(stored, QuantizedTensor) else reorder(stored)
