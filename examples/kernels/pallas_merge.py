"""A `merge_attention` in Pallas, on JAX arrays. It runs in Pallas's interpreter, so on any device.

lowbit conform --backend examples/kernels/pallas_merge.py
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from lowbit.conformance import Unsupported

ARRAYS = "jax"
ROWS = 8


def merge_attention(partials: Sequence[Sequence[jax.Array]]) -> tuple[jax.Array, ...]:
    *axes, v_dim = partials[0][0].shape
    if not partials[0][0].size:
        raise Unsupported("Pallas takes no empty arrays")
    widths = (v_dim, 1, 1)
    fields = [jnp.stack(field).reshape(len(partials), -1, width) for field, width in zip(zip(*partials), widths)]
    rows = fields[0].shape[1]
    out, max_logit, exp_sum = pl.pallas_call(
        _merge,
        out_shape=[jax.ShapeDtypeStruct((rows, width), jnp.float32) for width in widths],
        grid=(pl.cdiv(rows, ROWS),),
        in_specs=[pl.BlockSpec((len(partials), ROWS, width), lambda i: (0, i, 0)) for width in widths],
        out_specs=[pl.BlockSpec((ROWS, width), lambda i: (i, 0)) for width in widths],
        interpret=True,
    )(*fields)
    return out.reshape(*axes, v_dim), max_logit.reshape(axes), exp_sum.reshape(axes)


def _merge(outs, max_logits, exp_sums, out, max_logit, exp_sum):
    top = max_logits[...].max(axis=0)
    weights = exp_sums[...] * jnp.exp(max_logits[...] - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(axis=0)
    # XLA divides by way of a reciprocal, and a partial that is merged with empty ones alone must keep its bits.
    shares = jnp.where(weights == total, 1, weights / total)
    out[...], max_logit[...], exp_sum[...] = (shares * outs[...]).sum(axis=0), top, total
