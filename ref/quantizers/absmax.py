"""bitsandbytes' quantiser: divide each block by its largest magnitude and take the nearest entry of a table."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from lowbit.formats import BlockFormat
from lowbit.formats.codebooks import DYNAMIC_MAP
from lowbit.ref.formats.parts import Unpacked, write_arrays
from lowbit.ref.rounding import reciprocal_or_zero
from lowbit.tensor import QuantizedTensor


def nearest_entry(x: Array, code: Float32[Array, " entries"]) -> Int32[Array, "..."]:
    """The table may be in any order. A value on the midpoint of two entries takes the lower one."""
    order = jnp.argsort(code)
    midpoints = (code[order][:-1] + code[order][1:]) / 2
    method = "compare_all" if len(code) <= 16 else "scan_unrolled"  # whichever is faster
    return order[jnp.searchsorted(midpoints, x, method=method)].astype(jnp.int32)


def absmax_rule(x: Float32[Array, "..."], code: Float32[Array, " entries"], block_size: int) -> Unpacked:
    blocks = jnp.pad(x.ravel(), (0, -x.size % block_size)).reshape(-1, block_size)
    absmax = jnp.where(jnp.isfinite(blocks).all(axis=1), jnp.abs(blocks).max(axis=1), jnp.nan)
    # The reciprocal of a huge scale is subnormal, and may be flushed.
    shrink = jnp.where(absmax > 2.0**126, 0.25, 1.0)[:, None]
    scaled = blocks * shrink * reciprocal_or_zero(absmax[:, None] * shrink)
    return Unpacked(nearest_entry(scaled, code).ravel()[: x.size].reshape(x.shape), absmax)


def write_absmax(
    parts: Unpacked, format: BlockFormat, code: Array, block_size: int, nested_block_size: int | None
) -> QuantizedTensor:
    shape, bits = parts.codes.shape, format.values.width
    # As in bitsandbytes, the code for zero fills up the last byte.
    codes = jnp.append(parts.codes.ravel(), nearest_entry(jnp.zeros(-parts.codes.size % (8 // bits)), code))
    data = write_arrays(parts._replace(codes=codes), format)["data"].ravel()[: len(codes) * bits // 8]
    scales = _nest(parts.scale, nested_block_size) if nested_block_size else {"absmax": parts.scale}
    return QuantizedTensor.from_codes(data, format.name, shape, block_size=block_size, code=code, **scales)


def _nest(scales: Float32[Array, " blocks"], block_size: int) -> dict:
    """Quantise the scales as `int8`, around their mean."""
    # A bad scale must not reach the mean, through which it would spoil every block.
    finite = jnp.isfinite(scales)
    offset = jnp.where(finite, scales / jnp.maximum(finite.sum(), 1), 0).sum()
    table = jnp.asarray(DYNAMIC_MAP)
    second_level = absmax_rule(scales - offset, table, block_size)
    return {
        "absmax": second_level.codes.astype(jnp.uint8),
        "nested_absmax": second_level.scale,
        "nested_code": table,
        "nested_block_size": block_size,
        "offset": offset,
    }
