"""Floats as packed weights."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32

from lowbit import checks
from lowbit.formats import BlockFormat, TableFormat
from lowbit.ref.ggml_blocks import poisoned, write_blocks
from lowbit.ref.quantize_rules import RULES
from lowbit.ref.quantize_search import search
from lowbit.ref.quantize_tables import table_rule, write_tables
from lowbit.tensor import QuantizedTensor


def quantize(
    x: Float[Array, "..."],
    format: str,
    *,
    block_size: int | None = None,
    nested: bool = False,
    code: Float32[Array, " entries"] | None = None,
    importance: Float[Array, " columns"] | None = None,
) -> QuantizedTensor:
    """Pack `x`. A block that holds a NaN or an Inf, or whose scale overflows, decodes to non-finite values.

    Args:
        x: For a GGML format, its last axis is a whole number of blocks.
        format: A name from `lowbit.FORMATS`.
        block_size: For `nf4`, `fp4` and `int8`: a power of two from 32 to 4096, and 64 by default.
        nested: For the same formats: quantise the scales too.
        code: For the same formats: your own table of 16 or 256 finite values, in any order.
        importance: For the K and IQ4 formats: how much each column's squared error counts. A negative or non-finite
            one makes its blocks non-finite.
    """
    found, block_size = checks.quantize(x, format, block_size, nested, code, importance)
    if isinstance(found, TableFormat):
        return _quantize_table(x, found.code if code is None else code, found, block_size, bool(nested))
    return _quantize_blocks(x, importance, found)


@functools.partial(jax.jit, static_argnames=("format", "block_size", "nested"))
def _quantize_table(x: Array, code: Array, format: TableFormat, block_size: int, nested: bool) -> QuantizedTensor:
    parts = table_rule(lax.stop_gradient(x).astype(jnp.float32), code, block_size)
    return write_tables(parts, format, code, block_size, nested)


@functools.partial(jax.jit, static_argnames="format")
def _quantize_blocks(x: Array, importance: Array | None, format: BlockFormat) -> QuantizedTensor:
    per_row = (x.shape[-1] // format.block_size, format.block_size)
    rows = lax.stop_gradient(x).astype(jnp.float32).reshape(math.prod(x.shape[:-1]), *per_row)
    sound = jnp.isfinite(rows)
    if format.name in RULES:
        parts = RULES[format.name](rows.reshape(-1, format.block_size), format.name)
    else:
        importance = jnp.ones(x.shape[-1]) if importance is None else lax.stop_gradient(importance)
        importance = importance.astype(jnp.float32).reshape(per_row)
        sound &= jnp.isfinite(importance) & (importance >= 0)
        parts = search(rows, importance, format)
    parts = poisoned(parts, ~sound.all(axis=-1).reshape(-1, 1), format)
    return QuantizedTensor.from_ggml(write_blocks(parts, format), format.name, x.shape)
