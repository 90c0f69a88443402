"""torch's `scaled_dot_product_attention`, held to one of its backends."""

from collections.abc import Callable

import torch
from attention_adapter import with_mask
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from lowbit.conformance import Unsupported

REFUSALS = {
    "No available kernel": "torch declines these inputs",
    "No viable backend": "torch declines these inputs",
    "no kernel found to launch": "the backend has no kernel for these inputs",
    "No execution plans support": "cuDNN has no plan for these inputs",
    "No valid execution plans": "cuDNN has no plan for these inputs",
    "No valid engine configs": "cuDNN has no plan for these inputs",
}


def attention_by(backend: SDPBackend) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float | None, soft_cap: float | None) -> Tensor:
        if soft_cap:
            raise Unsupported("a soft cap")
        mask = _cuda_mask(seen, backend) if q.is_cuda else seen
        if backend == SDPBackend.EFFICIENT_ATTENTION and (group := q.shape[1] // k.shape[1]) > 1:
            k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))  # it cannot share a KV head
        try:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        except RuntimeError as error:
            for message, reason in REFUSALS.items():
                if message in str(error):
                    raise Unsupported(reason) from error
            raise

    return with_mask(attend)


def _cuda_mask(seen: Tensor, backend: SDPBackend) -> Tensor | None:
    """Full and causal attention have kernels of their own, which a boolean mask would never reach."""
    q_len, kv_len = seen.shape[2:]
    if seen.all():
        return None
    if torch.equal(seen, torch.ones_like(seen).tril(kv_len - q_len)):
        return causal_lower_right(q_len, kv_len)
    if backend == SDPBackend.FLASH_ATTENTION:
        raise Unsupported("a mask that is neither full nor causal")
    return seen.contiguous()
