"""One decoding step of a Llama over any kind of matrix, with as little as possible between the matmuls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lowbit.rope import rope_frequencies

Matmul = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sizes:
    """By default those of Llama-3-8B."""

    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 128256
    rope_base: float = 500000.0
    eps: float = 1e-5


class Layer(NamedTuple):
    """`qkv` is one fused matrix, or the fused Q and K and then V, when V has another format."""

    attention_norm: Tensor
    qkv: Sequence[Matmul]
    output: Matmul
    mlp_norm: Tensor
    gate_up: Matmul
    down: Matmul


class Model(NamedTuple):
    embed: Callable[[Tensor], Tensor]
    layers: Sequence[Layer]
    norm: Tensor
    head: Matmul


def add_and_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x + update
    return x, functional.rms_norm(x, weight.shape, weight, eps)


def store(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, position: Tensor) -> None:
    keys[:, position], values[:, position] = k, v


def gate(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=-1)
    return functional.silu(gates) * ups


class Decoder:
    """Holds a static cache and the position, both on the device, so that a step can be replayed from a CUDA graph.

    `fuse` is applied to the functions between the matmuls: `torch.compile` makes each of them one kernel.
    """

    def __init__(self, kernels: Any, sizes: Sizes, cache: Tensor, fuse: Callable[[Any], Any]) -> None:
        """`cache` is `[layers, 2, batch, length, kv_heads, head_dim]`."""
        self.kernels, self.sizes = kernels, sizes
        self.cache = [(keys.clone(), values.clone()) for keys, values in cache]
        self.position = torch.zeros(1, dtype=torch.int64, device=cache.device)
        self.frequencies = torch.tensor(rope_frequencies(sizes.head_dim, sizes.rope_base), device=cache.device)
        self.add_and_norm, self.store, self.gate = map(fuse, (add_and_norm, store, gate))

    def step(self, model: Model, tokens: Tensor) -> Tensor:
        """The logits after `tokens [batch]`, which are overwritten with the greedy next ones."""
        update = model.embed(tokens)
        x = torch.zeros_like(update)
        for layer, (keys, values) in zip(model.layers, self.cache):
            x, normed = self.add_and_norm(x, update, layer.attention_norm, self.sizes.eps)
            update = layer.output(self._attend([matmul(normed) for matmul in layer.qkv], keys, values))
            x, normed = self.add_and_norm(x, update, layer.mlp_norm, self.sizes.eps)
            update = layer.down(self.gate(layer.gate_up(normed)))
        logits = model.head(self.add_and_norm(x, update, model.norm, self.sizes.eps)[1])
        torch.argmax(logits, dim=-1, out=tokens)
        self.position += 1
        return logits

    def _attend(self, projections: list[Tensor], keys: Tensor, values: Tensor) -> Tensor:
        heads, kv_heads = self.sizes.heads, self.sizes.kv_heads
        parts = [part.view(len(part), 1, -1, self.sizes.head_dim) for part in projections]
        qk = self.kernels.rmsnorm_rope(parts[0][:, :, : heads + kv_heads], None, self.position, self.frequencies)
        self.store(keys, values, qk[:, :, heads:], parts[-1][:, :, -kv_heads:], self.position)
        return self.kernels.attention(qk[:, :, :heads], keys, values, last=self.position).flatten(1)
