"""torch's `scaled_dot_product_attention`, held to one of its backends."""

from collections.abc import Callable

import torch
from attention_adapter import with_mask
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lowbit.conformance import Unsupported


def attention_by(backend: SDPBackend) -> Callable[..., torch.Tensor]:
    def attend(q, k, v, seen, scale, soft_cap):
        if soft_cap:
            raise Unsupported("a soft cap")
        try:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise Unsupported("torch declines these inputs") from error
            raise

    return with_mask(attend)
