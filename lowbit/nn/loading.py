"""A transformers model from a GGUF file, with its weights still packed."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.arrays import to_torch
from lowbit.nn.attention import register_attention
from lowbit.nn.backends import check_backend, kernels_for
from lowbit.nn.layers import check_dtype
from lowbit.nn.model_file import ModelFile, Stored
from lowbit.nn.packed import PackedWeight
from lowbit.nn.surgery import PROJECTIONS, is_embedding, is_experts, is_linear, keep_rope_frequencies, packed_twin
from lowbit.tensor import QuantizedTensor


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
    check_dtype("from_gguf", dtype)
    check_backend("from_gguf", backend)
    file = ModelFile(path)
    register_attention()
    if attn_implementation is None:
        attn_implementation = "eager" if getattr(file.config, "attn_logit_softcapping", None) else "sdpa"
    model = file.empty_model(dtype=dtype, attn_implementation=attn_implementation)
    _Loader(file, model, torch.device(device), backend).fill()
    keep_rope_frequencies(model)
    return model.to(device).eval()


class _Loader:
    """Fills a model on the meta device. Each parameter must be in the file, and each of the file's tensors be used."""

    def __init__(self, file: ModelFile, model: Any, device: torch.device, backend: str | None) -> None:
        self.file, self.model, self.device, self.backend = file, model, device, backend
        self.loaded: dict[str, PackedWeight | nn.Parameter] = {}

    def fill(self) -> None:
        for name, module in list(self.model.named_modules()):
            if is_experts(module):
                self._fill_experts(name, module)
            else:
                self._fill(name, module)
        self.file.check_all_read()
        self._fill_computed_buffers()

    def _fill(self, name: str, module: nn.Module) -> None:
        packed = None
        for parameter, empty in list(module.named_parameters(recurse=False)):
            source = self.file.tensor_name(f"{name}.{parameter}")
            if source not in self.loaded:
                stored = self.file.read(f"{name}.{parameter}", empty.shape)
                if isinstance(stored, QuantizedTensor) and (is_linear(module) or is_embedding(module)):
                    self.loaded[source] = PackedWeight(stored.to(self.device))
                else:
                    self.loaded[source] = nn.Parameter(self._dense(stored, empty.dtype))
            value = self.loaded[source]
            if isinstance(value, PackedWeight):
                packed = value
            else:
                setattr(module, parameter, value)
        if packed is not None:
            self.model.set_submodule(name, packed_twin(module, [packed], self.backend))

    def _fill_experts(self, name: str, module: Any) -> None:
        (count, width, hidden), dtype = module.down_proj.shape, module.down_proj.dtype
        parameters = [f"{name}.{projection}.weight" for projection in PROJECTIONS]
        shapes = (count, hidden, width), (count, hidden, width), (count, width, hidden)
        stored = list(map(self.file.read, parameters, shapes))

        packed = [PackedWeight(w.to(self.device)) for w in stored if isinstance(w, QuantizedTensor)]
        if len(packed) == len(stored):
            self.model.set_submodule(name, packed_twin(module, packed, self.backend))
        elif packed:
            sources = ", ".join(map(self.file.tensor_name, parameters))
            raise self.file.error(f"{sources} must be all packed or all dense.")
        else:
            gate, up, down = (self._dense(w, dtype) for w in stored)
            module.gate_up_proj, module.down_proj = nn.Parameter(torch.cat([gate, up], dim=1)), nn.Parameter(down)

    def _fill_computed_buffers(self) -> None:
        """No file holds these, so they are made again, away from the meta device."""
        embedding = self.model.model.embed_tokens
        if hasattr(embedding, "embed_scale"):
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale)
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config)

    def _dense(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        if isinstance(stored, QuantizedTensor):  # a router: small, and read directly by transformers
            w = stored.to(self.device)
            return kernels_for(w.arrays["data"], self.backend).dequantize(w).to(dtype)
        return to_torch(stored, self.device).to(dtype)
