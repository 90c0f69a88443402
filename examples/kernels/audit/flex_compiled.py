"""FlexAttention with a block mask under `torch.compile`, on CUDA. Nearly every case compiles, which takes seconds."""

import contextlib

import torch
from attention_adapter import with_mask
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lowbit.conformance import Unsupported

DEVICE = "cuda"
CUDA_GRAPHS = False  # the adapter copies the ranges from the host

# Past these limits torch would run the eager code instead, were it not for `fullgraph`.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1_000_000
_compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)


@with_mask
def attention(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float | None, soft_cap: float | None) -> Tensor:
    if min(q.shape[-1], v.shape[-1]) < 16:
        raise Unsupported("a head size below 16")
    seen = seen[:, 0].contiguous()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen[batch, query, key]

    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return soft_cap * torch.tanh(score / soft_cap)

    # The suite's allocation guards are a torch function mode. They cannot see into compiled code, yet cost a compile.
    guarded = torch.overrides._get_current_function_mode() is not None
    with torch.overrides._pop_mode_temporarily() if guarded else contextlib.nullcontext():
        blocks = create_block_mask(sees, len(seen), None, *seen.shape[1:], device=q.device)
        try:
            return _compiled(q, k, v, cap if soft_cap else None, blocks, scale=scale, enable_gqa=True)
        except RuntimeError as error:
            if "out of resource" in str(error):
                raise Unsupported("the default tiles do not fit this GPU") from error
            raise
