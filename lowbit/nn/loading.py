"""A transformers model from a GGUF file, with its weights still packed."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from lowbit.arrays import to_torch
from lowbit.io import load_gguf
from lowbit.nn.architectures import Architecture
from lowbit.nn.attention import register_attention
from lowbit.nn.backends import check_backend, kernels_for
from lowbit.nn.layers import check_dtype
from lowbit.nn.packed import PackedWeight
from lowbit.nn.surgery import PROJECTIONS, is_embedding, is_experts, is_linear, keep_rope_frequencies, packed_twin
from lowbit.tensor import QuantizedTensor

Stored = QuantizedTensor | np.ndarray


def from_gguf(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    backend: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """A causal language model in eval mode. What the file holds packed is never expanded.

    Args:
        path: A GGUF file of the architecture llama, qwen2, qwen3, qwen3moe, gemma2 or gemma3.
        device: Where the model goes, one tensor at a time.
        dtype: Of the activations, and of the tensors that the file holds dense.
        backend: "triton" or "metal" for the packed layers. By default the device decides.
        attn_implementation: "lowbit" for our attention, which has no gradient, or one of transformers' own. The
            default is "sdpa", or "eager" for a model with a soft cap.
    """
    from transformers import AutoModelForCausalLM

    check_dtype("from_gguf", dtype)
    check_backend("from_gguf", backend)
    file = Architecture(load_gguf(path))
    config = file.config()
    config.name_or_path = str(file.weights.path.absolute())
    register_attention()
    if attn_implementation is None:
        attn_implementation = "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attn_implementation)
    _Loader(file, model, torch.device(device), backend).fill()
    keep_rope_frequencies(model)
    return model.to(device).eval()


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer that a GGUF file holds."""
    from transformers import AutoTokenizer

    weights = load_gguf(path)
    if "tokenizer.ggml.tokens" not in weights.metadata:
        raise ValueError(f"{path}: the file holds no tokenizer.")
    return AutoTokenizer.from_pretrained(Path(path).parent, gguf_file=Path(path).name)


class _Loader:
    """Fills a model on the meta device. Each parameter must be in the file, and each of the file's tensors be used."""

    def __init__(self, file: Architecture, model: Any, device: torch.device, backend: str | None) -> None:
        self.file, self.weights, self.model, self.device, self.backend = file, file.weights, model, device, backend
        self.unused = set(file.weights)
        self.loaded: dict[str, PackedWeight | nn.Parameter] = {}

    def fill(self) -> None:
        for name, module in list(self.model.named_modules()):
            if is_experts(module):
                self._fill_experts(name, module)
            else:
                self._fill(name, module)
        self._fill_computed_buffers()
        if self.unused:
            raise ValueError(
                f"{self.weights.path}: tensor {min(self.unused)!r} has no place in a {self.file.name} model "
                f"({len(self.unused)} such in all)."
            )

    def _fill(self, name: str, module: nn.Module) -> None:
        packed = None
        for parameter, empty in list(module.named_parameters(recurse=False)):
            tied = name == "lm_head" and self.model.config.tie_word_embeddings
            source = self.file.tensor_name("model.embed_tokens" if tied else name, parameter)
            if parameter == "bias" and source not in self.weights and name.endswith("o_proj"):
                setattr(module, parameter, None)  # transformers has one switch for all four biases, and files have two
                continue
            if source not in self.loaded:
                stored = self._read(source, empty.shape)
                may_stay_packed = parameter == "weight" and (is_linear(module) or is_embedding(module))
                if isinstance(stored, QuantizedTensor) and may_stay_packed:
                    self.loaded[source] = PackedWeight(stored.to(self.device))
                else:
                    self.loaded[source] = nn.Parameter(self._dense(source, stored, empty.dtype))
            value = self.loaded[source]
            if isinstance(value, PackedWeight):
                packed = value
            else:
                setattr(module, parameter, value)
        if packed is not None:
            self.model.set_submodule(name, packed_twin(module, [packed], self.backend))

    def _fill_experts(self, name: str, module: Any) -> None:
        (count, width, hidden), dtype = module.down_proj.shape, module.down_proj.dtype
        sources = [self.file.tensor_name(f"{name}.{projection}") for projection in PROJECTIONS]
        fused = sources[0].replace("ffn_gate", "ffn_gate_up")
        if fused in self.weights:
            stored = _halves(self._read(fused, (count, 2 * hidden, width)))
        else:
            stored = [self._read(source, (count, hidden, width)) for source in sources[:2]]
        stored.append(self._read(sources[2], (count, width, hidden)))

        packed = [PackedWeight(w.to(self.device)) for w in stored if isinstance(w, QuantizedTensor)]
        if len(packed) == len(stored):
            self.model.set_submodule(name, packed_twin(module, packed, self.backend))
        elif packed:
            raise ValueError(f"{self.weights.path}: {', '.join(sources)} must be all packed or all dense.")
        else:
            gate, up, down = (self._dense(source, w, dtype) for source, w in zip(sources, stored))
            module.gate_up_proj, module.down_proj = nn.Parameter(torch.cat([gate, up], dim=1)), nn.Parameter(down)

    def _fill_computed_buffers(self) -> None:
        """No file holds these, so they are made again, away from the meta device."""
        embedding = self.model.model.embed_tokens
        if hasattr(embedding, "embed_scale"):
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
        rope = self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config)
        if "rope_freqs.weight" in self.weights and not self.file.is_gemma:  # Llama 3.1's scaling
            divisors = to_torch(self._read("rope_freqs.weight", rope.inv_freq.shape))
            rope.inv_freq /= divisors
            rope.original_inv_freq /= divisors

    def _read(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.weights:
            raise ValueError(f"{self.weights.path}: tensor {name!r} is missing.")
        stored, config = self.weights[name], self.model.config
        if stored.shape != tuple(shape):
            raise ValueError(
                f"{self.weights.path}: tensor {name!r} has shape {list(stored.shape)}, "
                f"but the metadata makes it {list(shape)}."
            )
        self.unused.discard(name)
        if self.file.name == "llama" and (".attn_q." in name or ".attn_k." in name):
            return _split_halves(stored, config.head_dim)
        return stored

    def _dense(self, name: str, stored: Stored, dtype: torch.dtype) -> Tensor:
        if isinstance(stored, QuantizedTensor):  # a router: small, and read directly by transformers
            w = stored.to(self.device)
            tensor = kernels_for(w.arrays["data"], self.backend).dequantize(w)
        else:
            tensor = to_torch(stored)
        if self.file.is_gemma and name.endswith("norm.weight"):  # the file has the 1 that the module will add
            tensor = tensor.float() - 1
        return tensor.to(self.device, dtype, copy=True)


def _split_halves(stored: Stored, head_dim: int) -> Stored:
    """llama files rotate adjacent channels, and transformers split halves. Rows are whole blocks, so they can move."""

    def reorder(rows: np.ndarray) -> np.ndarray:
        return rearrange(rows, "(head pair half) ... -> (head half pair) ...", pair=head_dim // 2, half=2)

    return stored.map(reorder) if isinstance(stored, QuantizedTensor) else reorder(stored)


def _halves(stored: Stored) -> list[Stored]:
    """The first and second half of each expert's rows."""
    if not isinstance(stored, QuantizedTensor):
        return list(np.split(stored, 2, axis=1))
    halves = (np.ascontiguousarray(half) for half in np.split(stored.arrays["data"], 2, axis=1))
    return [QuantizedTensor.from_ggml(half, stored.format, (*half.shape[:2], stored.shape[2])) for half in halves]
