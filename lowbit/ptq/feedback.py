"""Error feedback, as in GPTQ: each column's rounding error is made up for by the columns that are rounded after it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from lowbit import ref
from lowbit.formats import BlockFormat, Int
from lowbit.ref.formats import factors
from lowbit.ref.formats.parts import value_of
from lowbit.ref.quantizers.levels import Levels
from lowbit.tensor import QuantizedTensor

PANEL = 32  # columns. Errors cross from earlier panels in one matmul.

_exactly = functools.partial(jnp.matmul, precision="highest")  # on a GPU, JAX would round the operands to TF32


def takes_feedback(format: BlockFormat) -> bool:
    """Whether each weight has a code of its own."""
    return format.values.group == 1 and format.signs is None


@jax.jit
def with_feedback(
    start: QuantizedTensor, w: Float32[Array, "n k"], order: Int32[Array, " k"], carry: Float32[Array, "k k"]
) -> QuantizedTensor:
    """`start` with new codes for `w`. Its scales, minima and zero points stay, so the columns may go in any `order`.

    The `j`th is rounded from `w_j + Σ_i carry[j, i] · (w_i − rounded_i)`, over the `i < j`.
    """
    format, parts = start.declaration, ref.unpack(start)
    levels, (values, scales, minima) = Levels(format.values), factors(start)
    own_values = parts.codes if isinstance(format.values, Int) else value_of(format.values, parts.codes)
    offsets = scales * (values - own_values) - minima  # the first term is that of the zero points
    lowest, highest = levels.ends
    if format.rule == "peak_to_highest_code":  # some of ggml's kernels negate q8_0's codes as bytes
        lowest = -highest

    n, k = w.shape
    size = math.gcd(k, PANEL)

    def round_panel(errors: Array, panel: tuple[Array, ...]) -> tuple[Array, Array]:
        first, carried, *columns = panel

        def round_column(own_errors: Array, column: tuple[Array, ...]) -> tuple[Array, Array]:
            index, own_carry, earlier, exact, scale, offset = column
            target = exact + earlier + _exactly(own_carry, own_errors)
            level = levels.nearest(jnp.clip(jnp.where(scale == 0, 0, (target - offset) / scale), lowest, highest))
            return own_errors.at[index].set(exact - (scale * level + offset)), level

        within = lax.dynamic_slice_in_dim(carried, first, size, axis=1)
        steps = jnp.arange(size), within, _exactly(carried, errors), *columns
        own_errors, chosen = lax.scan(round_column, jnp.zeros((size, n)), steps)
        return lax.dynamic_update_slice_in_dim(errors, own_errors, first, axis=0), chosen

    by_panel = (each.reshape(k // size, size, -1) for each in (carry, w.T[order], scales.T[order], offsets.T[order]))
    _, chosen = lax.scan(round_panel, jnp.zeros((k, n)), (jnp.arange(0, k, size), *by_panel))
    codes = levels.code(chosen.reshape(k, n)[jnp.argsort(order)].T)
    return ref.pack(parts._replace(codes=codes), format.name)
