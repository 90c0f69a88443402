"""`tail_rope` and `rmsnorm_rope`. Channels that are only copied, and rotations by zero, are exact."""

from typing import Any

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import DIVISION_ERROR, FLOAT32_ROUNDING, FUNCTION_ERROR, OVERFLOW, SMALLEST_NORMAL
from lowbit.ref.rmsnorm_rope import formula as rmsnorm_rope_formula
from lowbit.ref.tail_rope import formula as tail_rope_formula
from lowbit.rope import rope_frequencies

# batch, seq, heads, dim, pairs. From 64 tokens on, a Triton program takes several heads.
SHAPES = (
    (1, 1, 16, 512, 32),
    (3, 1, 4, 64, 32),
    (1, 64, 3, 128, 32),
    (1, 65, 9, 256, 128),
    (2, 33, 3, 10, 5),
    (3, 21, 1, 25, 7),
    (2, 3, 2, 130, 33),
    (1, 5, 2, 7, 0),
)
ROUND_SHAPES = ((2, 16, 4, 128, 64), (2, 16, 4, 64, 32), (1, 64, 2, 256, 64), (4, 1, 8, 512, 32))
EMPTY_SHAPES = ((0, 2, 2, 8, 2), (2, 0, 2, 8, 2), (1, 2, 0, 8, 2), (1, 2, 2, 0, 0))
DTYPE_PAIRS = tuple((given, wanted) for given in FLOAT_DTYPES for wanted in FLOAT_DTYPES)
POSITIONS = (
    (np.int32, (0, -1, 257, 131_071, 2**24 + 1, 2**31 - 1, -(2**31))),
    (np.int64, (0, -257, 2**24 + 1, 2**32 + 5, 2**40 + 2**16 + 1)),
    (np.uint32, (0, 131_071, 2**31, 2**32 - 1)),
)
# Ties between neighbours in bfloat16 and in float16, and values that only a second rounding would make ties.
HALFWAY = (1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1 - 3 * 2**-11, 1 + 2**-8 + 2**-20, 2**-25, 3 * 2**-25, 65519, 65520)
# A sine, a product and a sum. They scale with the inputs, not the result, because re·cos − im·sin can cancel.
ROTATION_ERROR = FUNCTION_ERROR + 2 * FLOAT32_ROUNDING
ROTATION_FLUSH = 4 * SMALLEST_NORMAL  # two inputs and two products


def tail_rope_cases(draw: Draw) -> Arguments:
    inverse = draw.in_turn(False, True)
    return _rope_arguments(draw) | {"inverse": inverse}


def rmsnorm_rope_cases(draw: Draw) -> Arguments:
    norm = draw.in_turn("none", "plain", "offset")
    eps = draw.in_turn(1e-6, 1e-6, 1e-2, 0.0, 0.0, draw.one_of(1e-24, 1e12))
    far = 1e30 if norm == "none" else 1e9  # so that no order of the products leaves float32's range
    scale = draw.in_turn(1.0, 1.0, 1.0, 168**-0.5, 168**-0.5, -2.0, 0.0, far, 1 / far)
    arguments = _rope_arguments(draw, 126 if norm == "none" else 55)
    x, weight = arguments.pop("x"), None
    if norm != "none":
        weight = draw.floats(x.shape[-1:], scale=draw.one_of(1, 1, 1, 2**-20, 2**20), non_finite=draw.chance(0.1))
        # Heads for which eps decides the result.
        for head, factor in zip(
            (x[:, :1, :1], x[:, 1:2, :1], x[:, 2:3, :1]), draw.random.permutation([0, 2**-10, 2**-22])
        ):
            if x.shape[1] * x.shape[2] > 1:
                head[...] = draw.floats(head.shape, x.dtype, texture="normal", scale=factor)
    return {
        "x": x,
        "weight": weight,
        **arguments,
        "eps": eps,
        "weight_offset": 0.0 if norm == "plain" else draw.one_of(1.0, 1.0, -0.3),
        "scale": scale,
    }


def _rope_arguments(draw: Draw, most: int = 126) -> Arguments:
    """Heads reach 2^±most."""
    shape, (dtype, out_dtype) = draw.in_turn(*SHAPES, None), draw.in_turn(*DTYPE_PAIRS)
    position_dtype, edges = draw.in_turn(*POSITIONS)
    batch, seq, heads, dim, pairs = draw.sizes(shape or draw.one_of(*EMPTY_SHAPES), *ROUND_SHAPES)
    position_shape = draw.in_turn((seq,), (batch, seq), (batch, seq), (batch, seq), (batch, 1), ())
    positions = draw.integers(position_shape, position_dtype, 0, draw.one_of(4096, 5_000_000), edges=edges)
    frequencies = rope_frequencies(2 * pairs, draw.one_of(1e4, 1e6))
    if draw.in_turn(False, False, True):
        sizes: Any = draw.one_of(1.0, draw.magnitudes([pairs], np.float32, 110))
        frequencies = draw.floats((pairs,), np.float32, scale=sizes, non_finite=True)
    by_head = draw.magnitudes((batch, seq, heads, 1), dtype, most)
    scale: Any = draw.in_turn(1.0, 3e4, by_head, by_head)
    spoilt = draw.in_turn(True, True, False)
    x = draw.floats((batch, seq, heads, dim), dtype, scale=scale, non_finite=spoilt)
    if out_dtype == np.float16 and dtype != np.float16:
        x = draw.sprinkle(x, [1e5, -1e5], 2)  # finite, but not in the output
    if dtype == np.float32 and out_dtype != dtype:
        x = draw.sprinkle(x, HALFWAY, x.size // 16)
    if positions.size > 1 and x.size:
        positions.flat[-1] = 0
        if spoilt:  # a sine of zero meets a value that is not finite
            x[-1, -1, -1, [0, -1]] = draw.one_of(np.nan, np.inf)
    return {
        "x": x,
        "positions": positions,
        "frequencies": frequencies,
        "out_dtype": None if out_dtype == dtype and draw.chance(0.5) else out_dtype,
    }


def expect_tail_rope(
    x: np.ndarray,
    positions: np.ndarray,
    frequencies: np.ndarray,
    inverse: bool = False,
    out_dtype: np.dtype | None = None,
) -> list[tuple[Expected]]:
    positions = np.broadcast_to(positions, x.shape[:2]).astype(np.int64)
    value = evaluate(tail_rope_formula, widen(x), positions, frequencies, inverse=inverse)
    copied, tail = np.split(np.abs(widen(x)), [x.shape[-1] - 2 * len(frequencies)], axis=-1)
    pair_size, angle = tail[..., 0::2] + tail[..., 1::2], _angles(positions, frequencies)
    rotated = np.isfinite(pair_size + angle) & (angle != 0)
    error = np.where(rotated, ROTATION_ERROR * pair_size + ROTATION_FLUSH, 0)
    bound = np.concatenate([np.zeros_like(copied), error.repeat(2, axis=-1)], axis=-1)
    return [(Expected(value, x.dtype if out_dtype is None else out_dtype, bound),)]


def expect_rmsnorm_rope(
    x: np.ndarray,
    weight: np.ndarray | None,
    positions: np.ndarray,
    frequencies: np.ndarray,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    scale: float = 1.0,
    out_dtype: np.dtype | None = None,
) -> list[tuple[Expected]]:
    dtype = x.dtype if out_dtype is None else out_dtype
    x, weight = widen(x), None if weight is None else widen(weight)
    positions = np.broadcast_to(positions, x.shape[:2]).astype(np.int64)
    value = evaluate(rmsnorm_rope_formula, x, weight, positions, frequencies, eps, weight_offset, scale)

    size, error, unspecified = np.abs(x), np.zeros_like(x), np.zeros(x.shape, bool)
    if weight is not None and x.size:
        size, error, unspecified = norm_error(size, abs(weight_offset) + np.abs(weight), eps)
    if scale != 1:
        unspecified = unspecified | _overflows(size * max(1, abs(scale)))
        size = size * abs(scale)
        error = error * abs(scale) + 2 * FLOAT32_ROUNDING * size + (1 + abs(scale)) * SMALLEST_NORMAL

    halves = [len(frequencies), 2 * len(frequencies)]
    (re, im, _), (re_error, im_error, rest_error) = (np.split(part, halves, axis=-1) for part in (size, error))
    rotated = _angles(positions, frequencies) != 0
    pair_error = re_error + im_error + np.where(rotated, ROTATION_ERROR * (re + im) + ROTATION_FLUSH, 0)
    bound = np.concatenate([pair_error, pair_error, rest_error], axis=-1)
    return [(Expected(value, dtype, bound, non_finite=~np.isfinite(value), unspecified=unspecified),)]


def _angles(positions: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """In NumPy, because JAX would flush a subnormal frequency, and a kernel need not."""
    return positions.astype(np.float32)[..., None, None] * frequencies


def norm_error(x: np.ndarray, gain: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the magnitudes going into the norm: those coming out, their errors, and the heads not specified."""
    dim, squares = x.shape[-1], np.sum(x * x, axis=-1, keepdims=True)
    radicand = squares / dim + eps
    inverse_rms = radicand**-0.5
    size = x * inverse_rms * gain
    # The squares and their sum, eps and its addition, the mean, and flushed squares. The root halves all of these.
    radicand_error = (dim + 2) * FLOAT32_ROUNDING + DIVISION_ERROR + 2 * SMALLEST_NORMAL / radicand
    # Then the root, weight_offset and its addition, and two products.
    error = (radicand_error / 2 + FUNCTION_ERROR + 4 * FLOAT32_ROUNDING) * size
    flushed = SMALLEST_NORMAL * (1 + (1 + inverse_rms) * gain + x * inverse_rms)
    underflows = (squares > 0) & (radicand < 16 * SMALLEST_NORMAL)
    return size, error + flushed, _overflows(squares) | _overflows(size) | _overflows(inverse_rms * gain) | underflows


def _overflows(size: np.ndarray) -> np.ndarray:
    return np.any(np.isfinite(size) & (size >= OVERFLOW), axis=-1, keepdims=True)


def plain_tail_rope(given: Plain) -> Arguments:
    return _plain_arguments(given) | {"inverse": given.options}


def plain_rmsnorm_rope(given: Plain) -> Arguments:
    options = {"weight_offset": float(given.options), "scale": 0.5 if given.options else 1.0}
    return _plain_arguments(given) | {"weight": given.normal(128), **options}


def _plain_arguments(given: Plain) -> Arguments:
    tokens = given.rows, given.size(2, 1)
    return {
        "x": given.normal(*tokens, given.size(2, 32), 128),
        "positions": given.draw.integers(tokens, np.int32, 0, 2047),
        "frequencies": rope_frequencies(64, 1e4),
    }


AXES = {"positions": "batch seq", "frequencies": "pairs", "x": "batch seq heads dim"}
SHARED = {"count": 27, "tiled": {"x positions": 0}}
register_cases(ops.tail_rope, tail_rope_cases, expect_tail_rope, axes=AXES, plain=plain_tail_rope, **SHARED)
register_cases(
    ops.rmsnorm_rope,
    rmsnorm_rope_cases,
    expect_rmsnorm_rope,
    axes=AXES | {"weight": "dim"},
    plain=plain_rmsnorm_rope,
    **SHARED,
)
