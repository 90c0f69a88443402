"""Floats as packed weights."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool

from lowbit import ops
from lowbit.formats import BlockFormat, TableFormat
from lowbit.ops.quantize import format_options
from lowbit.ref.ggml_blocks import Unpacked, poisoned, write_blocks
from lowbit.ref.quantize_rules import RULES
from lowbit.ref.quantize_search import search
from lowbit.ref.quantize_tables import table_rule, write_tables
from lowbit.tensor import QuantizedTensor


@ops.quantize.implement("ref")
def quantize(
    x: Array, format: str, block_size: int | None, nested: bool, code: Array | None, importance: Array | None
) -> QuantizedTensor:
    found, block_size = format_options("quantize", "x", x, format, block_size, nested, code)
    if isinstance(found, TableFormat):
        return _quantize_table(x, found.code if code is None else code, found, block_size, bool(nested))
    if found.name in RULES:
        return _quantize_by_rule(x, found)
    # A search takes seconds to compile, so it gets the same types on every call.
    columns = np.ones(x.shape[-1]) if importance is None else importance
    return _quantize_by_search(x.astype(np.float32), columns.astype(np.float32), found)


@functools.partial(jax.jit, static_argnames=("format", "block_size", "nested"))
def _quantize_table(x: Array, code: Array, format: TableFormat, block_size: int, nested: bool) -> QuantizedTensor:
    parts = table_rule(lax.stop_gradient(x).astype(jnp.float32), code, block_size)
    return write_tables(parts, format, code, block_size, nested)


@functools.partial(jax.jit, static_argnames="format")
def _quantize_by_rule(x: Array, format: BlockFormat) -> QuantizedTensor:
    blocks = lax.stop_gradient(x).astype(jnp.float32).reshape(-1, format.block_size)
    return _write(RULES[format.name](blocks, format.name), jnp.isfinite(x), format)


@functools.partial(jax.jit, static_argnames="format")
def _quantize_by_search(x: Array, importance: Array, format: BlockFormat) -> QuantizedTensor:
    x, importance = lax.stop_gradient((x, importance))
    row = (x.shape[-1] // format.block_size, format.block_size)
    parts = search(x.reshape(math.prod(x.shape[:-1]), *row), importance.reshape(row), format)
    return _write(parts, jnp.isfinite(x) & jnp.isfinite(importance) & (importance >= 0), format)


def _write(parts: Unpacked, sound: Bool[Array, "..."], format: BlockFormat) -> QuantizedTensor:
    bad = ~sound.reshape(-1, format.block_size).all(axis=1, keepdims=True)
    return QuantizedTensor.from_ggml(write_blocks(poisoned(parts, bad, format), format), format.name, sound.shape)
