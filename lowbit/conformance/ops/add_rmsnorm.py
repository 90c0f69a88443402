"""`add_rmsnorm`. The sum is exact, and the norm has the bound of the one in `rmsnorm_rope`."""

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import FLOAT_DTYPES, Draw, narrow
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.ops.rope import norm_error
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import SMALLEST_NORMAL
from lowbit.ops.add_rmsnorm import MAX_WIDTH
from lowbit.ref.add_rmsnorm import rmsnorm

SHAPES = ((1, 1, 4096), (5, 576), (2, 3, 65), (9, 7), (4, 1), (1030,), (2, 2, 2, 128), (2, MAX_WIDTH))
EMPTY_SHAPES = ((0, 8), (2, 0, 8), (3, 0))


def cases(draw: Draw) -> Arguments:
    shape = draw.in_turn(*SHAPES, None) or draw.one_of(*EMPTY_SHAPES)
    dtype: np.dtype = draw.in_turn(*FLOAT_DTYPES)
    spoilt = draw.in_turn(None, None, None, "x", "update", "weight")
    # In a small row eps decides the result, and the squares of a large one overflow float16.
    sizes = np.resize(draw.random.permutation([1, 1, 2**-10, 2**-20, 300, 3e4, 0]), shape[:-1])[..., None]
    sizes = draw.in_turn(sizes, sizes, draw.magnitudes(sizes.shape, dtype, 50))
    scale = sizes if sizes.all() or sizes.size > 1 else 1.0
    x, update = (draw.floats(shape, dtype, scale=scale, non_finite=spoilt == name) for name in ("x", "update"))
    return {
        "x": x,
        "update": draw.in_turn(update, update, update, None),
        "weight": draw.floats(
            shape[-1:], draw.one_of(dtype, None), scale=draw.one_of(1, 1, 2**-20, 2**20), non_finite=spoilt == "weight"
        ),
        "eps": draw.in_turn(1e-6, 1e-5, 1e-2, 0.0),
        "weight_offset": draw.in_turn(0.0, 1.0, -0.3),
    }


def expect(
    x: np.ndarray, update: np.ndarray | None, weight: np.ndarray, eps: float = 1e-6, weight_offset: float = 0.0
) -> list[tuple[Expected, Expected]]:
    """With subnormal inputs kept, and with them read as zero."""
    terms = widen(np.stack([x] if update is None else [x, update]))
    weight, permitted = widen(weight), []
    for kept in (terms, np.where(np.abs(terms) < SMALLEST_NORMAL, 0, terms)):
        total = widen(narrow(kept.sum(axis=0), x.dtype))
        normed = evaluate(rmsnorm, total, weight, eps, weight_offset)
        _, bound, unspecified = norm_error(np.abs(total), abs(weight_offset) + np.abs(weight), eps)
        norm = Expected(normed, x.dtype, bound, ~np.isfinite(normed), unspecified, name="normed")
        permitted.append((Expected(total, x.dtype, name="total"), norm))
    return permitted


def plain(given: Plain) -> Arguments:
    shape = given.rows, given.shape[1]
    arrays = {"x": given.normal(*shape), "update": given.normal(*shape), "weight": given.normal(shape[1])}
    return arrays | {"weight_offset": float(given.options)}


AXES = {"x": "batch seq rows dim", "update": "batch seq rows dim", "weight": "dim"}
register_cases(ops.add_rmsnorm, cases, expect, count=36, axes=AXES, plain=plain, tiled={"x update": 0})
