"""What the packed arrays of every format mean: each weight is `scale · value − minimum`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax
from jaxtyping import Float32, Int32

from lowbit.formats import BLOCK_FORMATS, TABLE_FORMATS
from lowbit.ref.ggml_blocks import PACKINGS, Unpacked, read_blocks
from lowbit.ref.rounding import rounded
from lowbit.tensor import QuantizedTensor


class Factors(NamedTuple):
    """Three float32 arrays in the tensor's shape."""

    values: Array
    scales: Array
    minima: Array


def decode(w: QuantizedTensor) -> Float32[Array, "..."]:
    values, scales, minima = factors(w)
    # Where there is a minimum the product is exact in float32, so a fused multiply-add gives the same bits.
    return scales * values - minima


@jax.jit
def factors(w: QuantizedTensor) -> Factors:
    """Each weight's value, scale and minimum."""
    if w.format in TABLE_FORMATS:
        values = w.arrays["code"][table_codes(w)]
        scales = _spread(table_scales(w), w.block_size, values.size).reshape(w.shape)
        return Factors(values, scales, jnp.zeros_like(values))

    format = BLOCK_FORMATS[w.format]
    codes, scale, minimum, sub_scales, sub_minima = block_parts(w)
    table = PACKINGS[w.format].table
    values = codes.astype(jnp.float32) if table is None else jnp.asarray(table, jnp.float32)[codes]
    if w.format == "mxfp4":
        values, scale = _normalize_scale(values, scale)

    def per_weight(of_block: Array | None, of_sub_block: Array | None) -> Array:
        if of_block is None:
            return jnp.zeros(w.shape, jnp.float32)
        product = of_block if of_sub_block is None else of_block * of_sub_block
        return jnp.repeat(product, format.sub_block_size, axis=1).reshape(w.shape)

    return Factors(values.reshape(w.shape), per_weight(scale, sub_scales), per_weight(minimum, sub_minima))


def block_parts(w: QuantizedTensor) -> Unpacked:
    """The parts of a tensor in a GGML format, with one row per block."""
    format = BLOCK_FORMATS[w.format]
    return read_blocks(w.arrays["data"].reshape(-1, format.block_bytes), format)


def table_codes(w: QuantizedTensor) -> Int32[Array, "..."]:
    """The codes of a tensor in a bitsandbytes format. The high nibble comes first."""
    codes = w.arrays["data"].astype(jnp.int32)
    if TABLE_FORMATS[w.format].bits == 4:
        codes = rearrange([codes >> 4, codes & 15], "nibble byte -> (byte nibble)")
    return codes[: math.prod(w.shape)].reshape(w.shape)


def table_scales(w: QuantizedTensor) -> Float32[Array, " blocks"]:
    """The scale of each block of a tensor in a bitsandbytes format."""
    absmax = w.arrays["absmax"]
    if w.nested_block_size is None:
        return absmax
    second_level = _spread(w.arrays["nested_absmax"], w.nested_block_size, len(absmax))
    return rounded(w.arrays["nested_code"][absmax.astype(jnp.int32)] * second_level) + w.arrays["offset"]


def _spread(scales: Float32[Array, " blocks"], block_size: int, count: int) -> Float32[Array, " count"]:
    return jnp.repeat(scales, block_size)[:count]


def _normalize_scale(values: Array, scale: Array) -> tuple[Array, Array]:
    """Move part of a subnormal scale into the values. XLA would read it as 0, though their product can be normal."""
    bits, smallest_normal = lax.bitcast_convert_type(scale, jnp.int32), 1 << 23
    fraction = jnp.minimum(bits, smallest_normal).astype(jnp.float32) / smallest_normal
    return values * fraction, lax.bitcast_convert_type(jnp.maximum(bits, smallest_normal), jnp.float32)
