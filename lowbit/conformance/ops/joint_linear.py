"""`joint_linear`. Each matrix's columns have the bound of `linear`, under any rounding that it permits."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np

from lowbit import ops
from lowbit.arrays import BFLOAT16
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.ops.linear import KINDS, REGIMES, draw_operands, permitted_results
from lowbit.conformance.packed import draw_weights, typical_product, whole_blocks
from lowbit.conformance.plain import Plain
from lowbit.formats import FORMATS
from lowbit.tensor import QuantizedTensor

# The rows of each matrix. Triton gives one launch to neighbours of one format whose rows are a multiple of 128.
WHOLE_TILES = ((128, 128), (128, 128, 128), (256, 128), (128, 128, 5))
RAGGED = ((33, 7, 1), (5,), (4, 0, 9), (64, 16), (3, 128, 128))
OTHER_FORMATS = ("q4_k", "q6_k", "q4_0", "q8_0", "nf4", "int8")
MIXED_BIAS_DTYPES = [BFLOAT16, np.dtype(np.float32), np.dtype(np.float16)]  # the first cannot hold the others


def cases(draw: Draw) -> Arguments:
    (dtypes, batches, _), ragged = draw.in_turn(*REGIMES), draw.in_turn(False, True)
    kind, has_biases = draw.in_turn(*KINDS), draw.in_turn(False, True, True, True)
    batch, dtype, rows = draw.one_of(*batches), draw.one_of(*dtypes), draw.one_of(*RAGGED if ragged else WHOLE_TILES)
    k = whole_blocks(draw.format, draw.one_of(23, 96, 1040) if ragged else draw.one_of(256, 256, 512))
    if draw.seldom(12):
        batch, rows, k = draw.one_of(((0,), rows, k), (batch, (0, 0), k), (batch, rows, 0))
    x, first = draw_operands(draw, batch, (rows[0], k), dtype, kind)
    weights = [first]
    for n in rows[1:]:
        source = _in_another_format(draw) if draw.chance(0.6 if ragged else 0.1) else draw
        weights.append(draw_weights(source, (n, k), kind if kind in ("exact", "range") else "typical"))
    if not has_biases:
        return {"x": x, "weights": weights}
    texture, bias_dtypes = "integers" if kind == "exact" else "normal", [dtype] * len(rows)
    if draw.chance(0.7 if ragged else 0.1):
        texture, bias_dtypes = "normal", MIXED_BIAS_DTYPES
    biases = []
    for n, w, bias_dtype in zip(rows, weights, bias_dtypes):
        scale, spoilt = 2**-4 if kind == "exact" else typical_product(x, w), kind == "non-finite" and n > 8
        biases.append(draw.floats([n], bias_dtype, texture=texture, scale=scale, non_finite=spoilt))
    return {"x": x, "weights": weights, "biases": biases}


def _in_another_format(draw: Draw) -> Draw:
    """The same stream. The format's blocks divide those of the case's own, in which the shrinker cuts."""
    block, other = whole_blocks(draw.format, 1), copy.copy(draw)
    fitting = [name for name in OTHER_FORMATS if name != draw.format and block % whole_blocks(name, 1) == 0]
    other.format = draw.one_of(*fitting)
    return other


def expect(
    x: np.ndarray, weights: Sequence[QuantizedTensor], biases: Sequence[np.ndarray] | None = None
) -> list[tuple[Expected]]:
    def side_by_side(layers: tuple[Expected, ...]) -> Expected:
        value, *rest = (
            np.concatenate([np.broadcast_to(getattr(layer, part), layer.value.shape) for layer in layers], axis=-1)
            for part in ("value", "bound", "non_finite", "unspecified")
        )
        return Expected(value, x.dtype, rest[0], rest[1], rest[2])

    permitted = [permitted_results(x, w, bias) for w, bias in itertools.zip_longest(weights, biases or ())]
    return [(side_by_side(layers),) for layers in itertools.product(*permitted)]


def plain(given: Plain) -> Arguments:
    """The rows are shared as between Q, K and V with four query heads to a KV head."""
    n, k = given.shape
    rows = n, max(n // 4, 1), max(n // 4, 1)
    return {
        "x": given.normal(given.rows, k),
        "weights": [given.weights(n, k) for n in rows],
        "biases": [given.normal(n) for n in rows] if given.options else None,
    }


AXES = {"x": "outer rows k", "weights": "n k", "biases": "n"}
register_cases(ops.joint_linear, cases, expect, count=2, formats=FORMATS, axes=AXES, plain=plain, tiled={"x": 0})
