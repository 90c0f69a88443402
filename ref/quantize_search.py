"""The quantiser of the K and IQ4 formats: a search for the least weighted squared error.

1. Fit each sub-block a float scale, and a minimum if the format has one, from several starting points.
2. Take the block's float16 factors from the largest of those, and try the integers around each sub-block's share.
3. Refit the float16 factors to the chosen integers by least squares, and try the integers again.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax
from jaxtyping import Float32

from lowbit.formats import BlockFormat
from lowbit.ref.ggml_blocks import PACKINGS, Packing, Unpacked
from lowbit.ref.quantize_rules import signed_peak
from lowbit.ref.rounding import SMALLEST_HALF, round_to_half

# Every array here is [rows, blocks, sub-blocks, weights], or broadcasts to that.
SUB_BLOCK, BLOCK = (-1,), (-2, -1)

# The starting points. The more levels a format has, the less it gains from clipping its peak.
OVERHANGS = np.linspace(-0.3, 0.6, 4)
STRETCHES = {8: np.linspace(0.8, 1.25, 12), 16: np.linspace(0.85, 1.15, 12), 64: np.linspace(0.85, 1.03, 12)}

Start = Callable[[Array], tuple[Array, Array]]  # from a choice to a scale and a minimum


class Fit(NamedTuple):
    """Weights are approximated by `scale · value − minimum`, with this error."""

    error: Array
    scale: Array
    minimum: Array


@dataclass(frozen=True)
class Problem:
    x: Array
    importance: Array
    packing: Packing

    def values(self, scale: Array, minimum: Array) -> Array:
        """The level nearest to each weight."""
        target, levels = (self.x + minimum) * _ratio(1, scale), self.packing.levels
        if self.packing.table is None:
            return jnp.clip(jnp.round(target), levels[0], levels[-1])
        nearest = jnp.full_like(target, levels[0])
        for below, above in itertools.pairwise(levels):
            nearest = jnp.where(target > (below + above) / 2, above, nearest)
        return nearest

    def error(self, scale: Array, minimum: Array) -> Array:
        residual = scale * self.values(scale, minimum) - minimum - self.x
        return self._sum(residual**2, SUB_BLOCK)

    def least_squares(self, u: Array, v: Array | int, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """The `a` and `b ≥ 0` that bring `a·u − b·v` closest to the weights. `b` is 0 in a format with no minima."""
        uu, ux = self._sum(u * u, axes), self._sum(u * self.x, axes)
        if not self.packing.sub_scales_and_minima:
            return _ratio(ux, uu), jnp.zeros_like(uu)
        uv, vv, vx = (self._sum(v * term, axes) for term in (u, v, self.x))
        # Where u and v are almost parallel, the determinant is rounding noise.
        determinant = uu * vv - uv * uv
        b = jnp.where(determinant > 1e-5 * uu * vv, jnp.maximum((uv * ux - uu * vx) / determinant, 0), 0)
        return _ratio(ux + b * uv, uu), b

    def _sum(self, terms: Array | int, axes: tuple[int, ...]) -> Array:
        return (self.importance * terms).sum(axes, keepdims=True)


def search(
    x: Float32[Array, "rows blocks size"], importance: Float32[Array, "blocks size"], format: BlockFormat
) -> Unpacked:
    """Each array of the result has one row per block."""
    # The floor keeps the fits determined, and a column of no importance near its value.
    importance = _ratio(importance, importance.max(axis=-1, keepdims=True)) + 1e-6
    x, importance = (rearrange(a, "... (sub i) -> ... sub i", i=format.sub_block_size) for a in (x, importance))
    problem = Problem(x, importance, PACKINGS[format.name])

    fit = _fit_sub_blocks(problem)
    if format.sub_block_size == format.block_size:
        scale = round_to_half(fit.scale)
        parts = Unpacked(problem.values(scale, fit.minimum), scale)
    else:
        parts = _fit_blocks(problem, fit)
    codes = parts.codes
    if problem.packing.table is not None:
        codes = sum((codes > level for level in problem.packing.levels[:-1]), jnp.zeros(codes.shape, jnp.int32))
    parts = parts._replace(codes=codes.astype(jnp.int32))
    return jax.tree.map(lambda array: rearrange(array, "row block sub i -> (row block) (sub i)"), parts)


def _fit_sub_blocks(problem: Problem) -> Fit:
    start, choices = (_range_starts if problem.packing.sub_scales_and_minima else _peak_starts)(problem)

    def refit(choice: Array) -> Fit:
        scale, minimum = problem.least_squares(problem.values(*start(choice)), 1, SUB_BLOCK)
        return Fit(problem.error(scale, minimum), scale, minimum)

    plain = start(jnp.asarray(choices[0], jnp.float32))
    return _best(Fit(problem.error(*plain), *plain), refit, choices)


def _range_starts(problem: Problem) -> tuple[Start, list]:
    """Each end of a sub-block's range lies some fraction of a step beyond the levels, or short of them."""
    low, high = jnp.minimum(problem.x.min(SUB_BLOCK, keepdims=True), 0), problem.x.max(SUB_BLOCK, keepdims=True)

    def start(overhangs: Array) -> tuple[Array, Array]:
        scale = (high - low) / (problem.packing.levels[-1] + overhangs.sum())
        return scale, -low - overhangs[0] * scale

    return start, [(0, 0), *itertools.product(OVERHANGS, repeat=2)]


def _peak_starts(problem: Problem) -> tuple[Start, list]:
    """A sub-block's peak lands near the lowest level, or near the highest."""
    peak, levels = signed_peak(problem.x), problem.packing.levels
    targets = np.outer([levels[0], levels[-1]], STRETCHES[len(levels)])
    return lambda target: (peak / target, jnp.zeros_like(peak)), [levels[0], *targets.flat]


def _fit_blocks(problem: Problem, fit: Fit) -> Unpacked:
    pairs = problem.packing.sub_scales_and_minima
    storage = pairs or problem.packing.sub_scales
    assert storage is not None
    lowest, highest = storage.lowest, storage.highest
    moves = [(scale, minimum) for scale in (-1, 0, 1) for minimum in ((-1, 0, 1) if pairs else (0,))]

    def choose_integers(d: Array, m: Array, around: tuple[Array, Array]) -> Fit:
        def moved(move: Array) -> Fit:
            scale, minimum = (jnp.clip(centre + by, lowest, highest) for centre, by in zip(around, move))
            return Fit(problem.error(d * scale, m * minimum), scale, minimum)

        return _best(moved(jnp.zeros(2, jnp.float32)), moved, [move for move in moves if any(move)])

    def factor(of_sub_blocks: Array) -> Array:
        exact = signed_peak(of_sub_blocks[..., 0])[..., None] / (lowest or highest)
        # Rounding a subnormal down could leave the largest sub-block far beyond the integers' reach.
        return round_to_half(exact + jnp.sign(exact) * (SMALLEST_HALF / 2))

    d, m = factor(fit.scale), factor(fit.minimum)
    integers = choose_integers(d, m, (jnp.round(_ratio(fit.scale, d)), jnp.round(_ratio(fit.minimum, m))))

    values = problem.values(d * integers.scale, m * integers.minimum)
    new_d, new_m = map(round_to_half, problem.least_squares(integers.scale * values, integers.minimum, BLOCK))
    new = choose_integers(new_d, new_m, (integers.scale, integers.minimum))
    better = new.error.sum(BLOCK, keepdims=True) < integers.error.sum(BLOCK, keepdims=True)
    d, m, (_, scales, minima) = _where(better, (new_d, new_m, new), (d, m, integers))

    parts = Unpacked(problem.values(d * scales, m * minima), d, sub_scales=scales.astype(jnp.int32))
    return parts._replace(minimum=m, sub_minima=minima.astype(jnp.int32)) if pairs else parts


def _best(first: Fit, attempt: Callable[[Array], Fit], choices: list) -> Fit:
    """For each sub-block, the fit of least error. The attempts run in turn, so memory does not grow with them."""

    def keep_better(best: Fit, choice: Array) -> tuple[Fit, None]:
        fit = attempt(choice)
        return _where(fit.error < best.error, fit, best), None

    return lax.scan(keep_better, first, jnp.asarray(choices, jnp.float32))[0]


def _where(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


def _ratio(a: Array | int, b: Array) -> Array:
    return jnp.where(b == 0, 0, a / b)
