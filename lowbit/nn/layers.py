"""Layers whose weights stay packed and frozen."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lowbit.arrays import FLOATS, describe, dtype_name, is_array, to_torch
from lowbit.nn.backends import check_backend, kernels_for
from lowbit.nn.packed import PackedWeight
from lowbit.tensor import QuantizedTensor


class _PackedLayer(nn.Module):
    def __init__(self, weight: QuantizedTensor | PackedWeight, axes: tuple[str, ...], backend: str | None) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(weight, QuantizedTensor | PackedWeight):
            raise TypeError(f"{name}: weight is {describe(weight)}, but must be a QuantizedTensor.")
        if len(weight.shape) != len(axes):
            raise ValueError(f"{name}: weight has shape {list(weight.shape)}, but must be [{', '.join(axes)}].")
        check_backend(name, backend)
        self.packed = weight if isinstance(weight, PackedWeight) else PackedWeight(weight)
        self.backend = backend

    @property
    def weight(self) -> QuantizedTensor:
        return self.packed.tensor()

    def extra_repr(self) -> str:
        return "" if self.backend is None else f"backend={self.backend!r}"


class Linear(_PackedLayer):
    """`torch.nn.Linear` over a packed `[out_features, in_features]`. Gradients reach the input and the bias.

    Args:
        weight: A QuantizedTensor, or another layer's `packed` to tie the two.
        bias: A Parameter is kept as it is. Any other array is copied into a new one.
        backend: "triton" or "metal". By default Triton runs CUDA tensors, and Metal all others.
    """

    def __init__(
        self, weight: QuantizedTensor | PackedWeight, bias: Tensor | None = None, *, backend: str | None = None
    ) -> None:
        super().__init__(weight, ("out_features", "in_features"), backend)
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            if not is_array(bias) or dtype_name(bias.dtype) not in FLOATS:
                raise TypeError(f"Linear: bias is {describe(bias)}, but must be a float array.")
            if tuple(bias.shape) != (self.out_features,):
                raise ValueError(f"Linear: bias is {describe(bias)}, but must be [{self.out_features}].")
            if not isinstance(bias, nn.Parameter):
                bias = nn.Parameter(to_torch(bias).detach().to(self.weight.arrays["data"].device, copy=True))
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return kernels_for(x, self.backend).linear(_autocast(x), self.weight, self.bias)


class Embedding(_PackedLayer):
    """`torch.nn.Embedding` over a packed `[num_embeddings, embedding_dim]`. An id out of range gives zeros.

    The rows are decoded to `dtype`, which follows `.to(dtype)`, and multiplied by `scale` as in Gemma.
    """

    like: Tensor

    def __init__(
        self,
        weight: QuantizedTensor | PackedWeight,
        *,
        dtype: torch.dtype = torch.float32,
        scale: float = 1.0,
        backend: str | None = None,
    ) -> None:
        super().__init__(weight, ("num_embeddings", "embedding_dim"), backend)
        check_dtype("Embedding", dtype)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.scale = scale
        like = self.weight.arrays["data"].new_empty(0, dtype=dtype)
        self.register_buffer("like", like, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = kernels_for(ids, self.backend).dequantize(self.weight, self.like.dtype, rows=ids)
        # Gemma rounds its scale to the dtype first.
        return rows if self.scale == 1 else rows * rows.new_full((), self.scale)


class Experts(_PackedLayer):
    """`expert_linear` over a packed `[n_experts, out_features, in_features]`. It has no gradient."""

    def __init__(self, weight: QuantizedTensor | PackedWeight, *, backend: str | None = None) -> None:
        super().__init__(weight, ("n_experts", "out_features", "in_features"), backend)
        self.n_experts, self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """`x [tokens, k]` or `[tokens, top_k, k]` and `experts [tokens, top_k]` give `[tokens, top_k, n]`."""
        return kernels_for(x, self.backend).expert_linear(_autocast(x), self.weight, experts)


class GatedExperts(nn.Module):
    """Stands in for transformers' fused experts. The projections are apart, since their formats may differ."""

    def __init__(self, gate: Experts, up: Experts, down: Experts, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.act_fn = gate, up, down, activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden_states, top_k_index), self.up_proj(hidden_states, top_k_index)
        outputs = self.down_proj(self.act_fn(gate) * up, top_k_index)
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def check_dtype(context: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"{context}: dtype is {dtype!r}, but must be torch.float32, torch.float16 or torch.bfloat16.")


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else x
