"""ggml's closed-form quantisers. Every rounding is part of the rule, so that the bytes are the library's."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from lowbit.formats import BlockFormat, codebooks
from lowbit.ref.formats.parts import Unpacked
from lowbit.ref.rounding import divide, reciprocal_or_zero, rounded

Blocks = Float32[Array, "blocks 32"]


def signed_peak(x: Array) -> Array:
    """The first element of the largest magnitude along the last axis, which is kept."""
    return jnp.take_along_axis(x, jnp.abs(x).argmax(axis=-1, keepdims=True), axis=-1)


def _peak_to_lowest_code(x: Blocks, format: BlockFormat) -> Unpacked:
    lowest, highest = int(format.code.min()), int(format.code.max())
    scale = signed_peak(x) / lowest  # a power of two
    biased = (rounded(x * reciprocal_or_zero(scale)) + (0.5 - lowest)).astype(jnp.int32)
    return Unpacked(jnp.clip(biased + lowest, lowest, highest), scale)


def _range_to_all_codes(x: Blocks, format: BlockFormat) -> Unpacked:
    highest = int(format.code.max())
    low, high = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
    scale = divide(high - low, highest)
    codes = (rounded((x - low) * reciprocal_or_zero(scale)) + 0.5).astype(jnp.int32)
    return Unpacked(jnp.clip(codes, 0, highest), scale, minimum=-low)


def _peak_to_highest_code(x: Blocks, format: BlockFormat) -> Unpacked:
    scale = divide(jnp.abs(x).max(axis=-1, keepdims=True), int(format.code.max()))
    codes = lax.round(x * reciprocal_or_zero(scale), lax.RoundingMethod.AWAY_FROM_ZERO)
    return Unpacked(codes.astype(jnp.int32), scale)


def _peak_to_top_binade(x: Blocks, format: BlockFormat) -> Unpacked:
    """The scale is the power of two that puts the peak between 8 and 16. A tie takes the smaller magnitude."""
    peak_exponent = lax.bitcast_convert_type(jnp.abs(x).max(axis=-1, keepdims=True), jnp.int32) >> 23
    e, scales = jnp.maximum(peak_exponent - 2, 0), jnp.asarray(codebooks.POWERS_OF_TWO)
    # 2^(128 − e) in two factors, since it can be too large for float32.
    magnitude = jnp.abs(x) * scales[192 - e // 2] * scales[192 - (e - e // 2)]
    values = format.code[:8]
    codes = sum((magnitude > midpoint for midpoint in (values[:-1] + values[1:]) / 2), jnp.zeros(x.shape, jnp.int32))
    return Unpacked(jnp.where((x < 0) & (codes > 0), codes + 8, codes), scales[e])


RULES = {
    "peak_to_lowest_code": _peak_to_lowest_code,
    "range_to_all_codes": _range_to_all_codes,
    "peak_to_highest_code": _peak_to_highest_code,
    "peak_to_top_binade": _peak_to_top_binade,
}
