"""`jax.nn.dot_product_attention`, in its XLA implementation."""

import jax
from attention_adapter import with_mask

from lowbit.arrays import to_numpy, to_torch
from lowbit.conformance import Unsupported

DEVICE = "cpu"


@with_mask
def attention(q, k, v, seen, scale, soft_cap):
    if soft_cap or v.shape != k.shape:
        raise Unsupported("a soft cap, or a V of another width than K")
    q, k, v = (jax.numpy.asarray(to_numpy(x.transpose(1, 2))) for x in (q, k, v))
    out = jax.nn.dot_product_attention(q, k, v, mask=to_numpy(seen), scale=scale, implementation="xla")
    return to_torch(out).transpose(1, 2)
