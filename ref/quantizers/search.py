"""The quantiser of any format without a rule of its own: a search for the least weighted squared error.

1. Fit each sub-block a float scale, and a minimum if the format has one, from several starting points.
2. Take the block's factors from the largest of those, and try the levels around each sub-block's share.
3. Refit the block's factors to the chosen levels by least squares, and try the levels again.

A format without sub-scales is one sub-block to a block, and only tries the levels around its fit.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array, lax
from jaxtyping import Float32

from lowbit.formats import BlockFormat, Float, Int, Table
from lowbit.ref.formats.parts import Unpacked
from lowbit.ref.quantizers.levels import Levels
from lowbit.ref.quantizers.rules import signed_peak
from lowbit.ref.quantizers.vectors import nearby_vector, nearest_vector

# Every array here is [blocks, sub-blocks, weights], or broadcasts to that. A block is what shares a scale.
SUB_BLOCK, BLOCK = (-1,), (-2, -1)

# The starting points, for up to so many levels. The more a format has, the less it gains from clipping its peak.
OVERHANGS = np.linspace(-0.3, 0.6, 4)
STRETCHES = {
    4: np.linspace(0.9, 3, 12),
    8: np.linspace(0.8, 1.25, 12),
    32: np.linspace(0.85, 1.15, 12),
    np.inf: np.linspace(0.85, 1.03, 12),
}
# A codebook of vectors takes long to search, and its fit depends on the bulk of the weights more than on their peak.
RMS_STRETCHES = np.linspace(0.8, 1.3, 4)

Start = Callable[[Array], tuple[Array, Array]]  # from a choice to a scale and a minimum


class Fit(NamedTuple):
    """Weights are approximated by `scale · value − minimum`, with this error."""

    error: Array
    scale: Array
    minimum: Array


class Rounded(NamedTuple):
    """The values nearest to the weights, and what Unpacked holds for them."""

    values: Array
    codes: Array
    zero_points: Array | None = None


@dataclass(frozen=True)
class Problem:
    """In a format with signs, they are chosen first, and `x` is the weights times their signs."""

    x: Array
    importance: Array
    format: BlockFormat
    find_vector: Callable[[Table, Array, Array], Array] = nearby_vector

    def levels(self, *roles: str) -> Levels:
        """Of the first of these parts that the format has."""
        return Levels(next(part for role in roles if (part := getattr(self.format, role)) is not None))

    @property
    def has_minimum(self) -> bool:
        return self.format.minimum is not None

    @property
    def minimum_is_unsigned(self) -> bool:
        return not isinstance(self.levels("sub_minimum", "minimum").number, Float)

    def rounded(self, scale: Array, minimum: Array) -> Rounded:
        target, number = (self.x + minimum) * _ratio(1, scale), self.format.zero_point
        if number is None:
            return self._nearest(target)
        shared = self.format.extent(number).columns

        def by_zero_point(array: Array) -> Array:
            return rearrange(array, "... (z i) -> ... z i", i=shared)

        def attempt(zero: Array, code: Array) -> tuple[Array, ...]:
            values, codes, _ = self._nearest((by_zero_point(target) + zero).reshape(target.shape))
            values = by_zero_point(values) - zero
            error = (by_zero_point(self.importance) * (values - by_zero_point(target)) ** 2).sum(-1, keepdims=True)
            codes = rearrange(codes, "... (z i) -> ... z i", z=error.shape[-2])
            return error, values, codes, jnp.broadcast_to(code, error.shape)

        if isinstance(number, Int):  # the two that come nearest to centring the weights on the levels
            ends = by_zero_point(target).min(-1, keepdims=True) + by_zero_point(target).max(-1, keepdims=True)
            below = jnp.floor((sum(self.levels("values").ends) - ends) / 2)
            zeros = (Levels(number).nearest(below + step) for step in (0, 1))
            first, second = (attempt(zero, zero.astype(jnp.int32)) for zero in zeros)
        else:
            first, second = (attempt(zero, jnp.int32(code)) for code, zero in enumerate(number.entries))
        _, *best = _where(second[0] < first[0], second, first)
        return Rounded(*(rearrange(array, "... z i -> ... (z i)") for array in best))

    def error(self, scale: Array, minimum: Array) -> Array:
        residual = scale * self.rounded(scale, minimum).values - minimum - self.x
        return self.sum(residual**2, SUB_BLOCK)

    def least_squares(self, u: Array, v: Array | int, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """The `a` and `b` that bring `a·u − b·v` closest to the weights. `b` is 0 in a format with no minimum."""
        uu, ux = self.sum(u * u, axes), self.sum(u * self.x, axes)
        if not self.has_minimum:
            return _ratio(ux, uu), jnp.zeros_like(uu)
        uv, vv, vx = (self.sum(v * term, axes) for term in (u, v, self.x))
        # Where u and v are almost parallel, the determinant is rounding noise.
        determinant = uu * vv - uv * uv
        b = jnp.where(determinant > 1e-5 * uu * vv, (uv * ux - uu * vx) / determinant, 0)
        b = jnp.maximum(b, 0) if self.minimum_is_unsigned else b
        return _ratio(ux + b * uv, uu), b

    def _nearest(self, target: Array) -> Rounded:
        if isinstance(table := self.format.values, Table) and table.group > 1:
            codes = self.find_vector(table, target, self.importance)
            return Rounded(jnp.asarray(table.table)[codes].reshape(target.shape), codes)
        values = self.levels("values").nearest(target)
        return Rounded(values, self.levels("values").code(values))

    def sum(self, terms: Array | int, axes: tuple[int, ...]) -> Array:
        return (self.importance * terms).sum(axes, keepdims=True)


def search(
    x: Float32[Array, "rows blocks size"],
    importance: Float32[Array, "#rows blocks size"],
    format: BlockFormat,
    sub_blocks: int,
) -> Unpacked:
    """Each array of the result has one row per block. A scale that the format cannot hold is NaN or Inf."""
    # The floor keeps the fits determined, and a column of no importance near its value.
    importance = _ratio(importance, importance.max(axis=-1, keepdims=True)) + 1e-6
    pattern = "row block (sub i) -> (row block) sub i"  # an axis of one row would make XLA's sums on a CPU slow
    x, importance = (rearrange(a, pattern, sub=sub_blocks) for a in jnp.broadcast_arrays(x, importance))
    problem = Problem(x, importance, format)
    signs = None
    if format.signs is not None:
        signs = nearest_vector(format.signs, x, importance)
        problem = replace(problem, x=x * jnp.asarray(format.signs.table)[signs].reshape(x.shape))
    parts = (_round_factors if format.sub_scale is None else _fit_blocks)(problem, _fit_sub_blocks(problem))
    parts = parts._replace(signs=signs)
    return jax.tree.map(lambda array: rearrange(array, "block sub i -> block (sub i)"), parts)


def _fit_sub_blocks(problem: Problem) -> Fit:
    if problem.format.values.group > 1:
        return _fit_vectors(problem)
    start, choices = (_range_starts if problem.has_minimum else _peak_starts)(problem)

    def refit(choice: Array) -> Fit:
        scale, minimum = problem.least_squares(problem.rounded(*start(choice)).values, 1, SUB_BLOCK)
        return Fit(problem.error(scale, minimum), scale, minimum)

    plain = start(jnp.asarray(choices[0], jnp.float32))
    return _best(Fit(problem.error(*plain), *plain), refit, choices)


def _fit_vectors(problem: Problem) -> Fit:
    """The sub-block's RMS lands near that of the codebook, or its peak on the largest level."""
    codebook, total = problem.format.code, problem.sum(1, SUB_BLOCK)
    rms = jnp.sqrt(_ratio(problem.sum(problem.x**2, SUB_BLOCK), total) / np.mean(codebook**2))
    peak = jnp.abs(problem.x).max(SUB_BLOCK, keepdims=True) / np.abs(problem.format.levels).max()
    zero = jnp.zeros_like(peak)

    def refit(stretch: Array) -> Fit:
        values = problem.rounded(jnp.where(stretch > 0, rms * stretch, peak), zero).values
        scale = jnp.maximum(problem.least_squares(values, 1, SUB_BLOCK)[0], 0)
        return Fit(problem.sum((scale * values - problem.x) ** 2, SUB_BLOCK), scale, zero)

    return _best(Fit(zero + jnp.inf, peak, zero), refit, [0, *RMS_STRETCHES])


def _range_starts(problem: Problem) -> tuple[Start, list]:
    """Each end of a sub-block's range lies some fraction of a step beyond the levels, or short of them."""
    low, high = problem.x.min(SUB_BLOCK, keepdims=True), problem.x.max(SUB_BLOCK, keepdims=True)
    low = jnp.minimum(low, 0) if problem.minimum_is_unsigned else low
    levels = problem.levels("values").ascending
    step = np.ptp(levels) / (len(levels) - 1)

    def start(overhangs: Array) -> tuple[Array, Array]:
        scale = (high - low) / (np.ptp(levels) + step * overhangs.sum())
        return scale, (levels[0] - step * overhangs[0]) * scale - low

    return start, [(0, 0), *itertools.product(OVERHANGS, repeat=2)]


def _peak_starts(problem: Problem) -> tuple[Start, list]:
    """A sub-block's peak lands near the lowest level, or near the highest. An unsigned scale cannot choose which."""
    peak, levels = signed_peak(problem.x), problem.levels("values").ascending
    if problem.format.signs is not None:
        levels = np.union1d(levels, -levels)
    ends = [end for end in (levels[0], levels[-1]) if end]
    if isinstance(problem.format.zero_point, Int):  # it centres the weights' range, which holds 0, on the levels
        peak = problem.x.max(SUB_BLOCK, keepdims=True, initial=0) - problem.x.min(SUB_BLOCK, keepdims=True, initial=0)
        ends = [np.ptp(levels)]
    elif np.array_equal(levels, -levels[::-1]) or not problem.levels("sub_scale", "scale").is_signed:
        peak, ends = jnp.abs(peak), [min(np.abs(ends))]
    targets = np.outer(ends, next(stretches for most, stretches in STRETCHES.items() if len(levels) <= most))
    return lambda target: (peak / target, jnp.zeros_like(peak)), [ends[0], *targets.flat]


def _round_factors(problem: Problem, fit: Fit) -> Unpacked:
    _, scale, minimum = _choose_levels(problem, ("scale", "minimum"), (1, 1), (fit.scale, fit.minimum))
    return _parts(problem, scale, minimum, scale=_nan_on_overflow(problem, fit, scale), minimum=minimum)


def _fit_blocks(problem: Problem, fit: Fit) -> Unpacked:
    roles = ("sub_scale", "sub_minimum")
    wanted = fit._replace(scale=_factor(problem, "scale", fit.scale), minimum=_factor(problem, "minimum", fit.minimum))
    d, m = problem.levels("scale").covering(wanted.scale), problem.levels("minimum", "scale").covering(wanted.minimum)
    subs = _choose_levels(problem, roles, (d, m), (_ratio(fit.scale, d), _ratio(fit.minimum, m)))

    values = problem.rounded(d * subs.scale, m * subs.minimum).values
    new_d, new_m = problem.least_squares(subs.scale * values, subs.minimum, BLOCK)
    new_d, new_m = problem.levels("scale").nearest(new_d), problem.levels("minimum", "scale").nearest(new_m)
    new = _choose_levels(problem, roles, (new_d, new_m), (subs.scale, subs.minimum))
    better = new.error.sum(BLOCK, keepdims=True) < subs.error.sum(BLOCK, keepdims=True)
    d, m, (_, scales, minima) = _where(better, (new_d, new_m, new), (d, m, subs))

    parts = _parts(problem, d * scales, m * minima, scale=_nan_on_overflow(problem, wanted, d), minimum=m)
    return parts._replace(sub_scales=scales, sub_minima=minima if problem.has_minimum else None)


def _factor(problem: Problem, role: str, of_sub_blocks: Array) -> Array:
    """The block's factor that brings its largest sub-block to the end of their levels."""
    if role == "minimum" and not problem.has_minimum:
        return of_sub_blocks[..., :1, :]
    peak, (lowest, highest) = signed_peak(of_sub_blocks[..., 0])[..., None], problem.levels(f"sub_{role}").ends
    if problem.levels(f"sub_{role}").is_fine:
        return jnp.abs(peak)
    if -lowest > highest and problem.levels(role).is_signed:
        return peak / lowest
    return jnp.abs(peak) / highest


def _choose_levels(
    problem: Problem, roles: tuple[str, str], factors: tuple[Any, Any], around: tuple[Array, Array]
) -> Fit:
    """The best levels of the parts `roles` next to `around`, given the factors that multiply them."""
    levels = [problem.levels(role) for role in roles[: 1 + problem.has_minimum]]
    moves = list(itertools.product(*((0,) if each.is_fine else (-1, 0, 1) for each in levels)))

    def moved(move: Array) -> Fit:
        scale, *minimum = (each.nearest(centre, by) for each, centre, by in zip(levels, around, move))
        minimum = minimum or [jnp.zeros_like(scale)]
        return Fit(problem.error(factors[0] * scale, factors[1] * minimum[0]), scale, minimum[0])

    first, others = moved(jnp.zeros(len(levels), jnp.float32)), [move for move in moves if any(move)]
    return _best(first, moved, others) if others else first


def _nan_on_overflow(problem: Problem, wanted: Fit, scale: Array) -> Array:
    """Where a float16 would become Inf, coarse levels just end, which would hide how large the weights are."""
    for role, factor in (("scale", wanted.scale), ("minimum", wanted.minimum))[: 1 + problem.has_minimum]:
        if not problem.levels(role).is_fine:
            scale = jnp.where(jnp.abs(factor) > 1.25 * problem.levels(role).number.largest, jnp.nan, scale)
    return scale


def _parts(problem: Problem, scales: Array, minima: Array, *, scale: Array, minimum: Array) -> Unpacked:
    _, codes, zero_points = replace(problem, find_vector=nearest_vector).rounded(scales, minima)
    return Unpacked(codes, scale, minimum if problem.has_minimum else None, zero_points=zero_points)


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
