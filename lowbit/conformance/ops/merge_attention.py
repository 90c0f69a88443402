"""`merge_attention`. The maximum is exact, and so is a merge in which at most one partial is not empty."""

from collections.abc import Sequence

import numpy as np

from lowbit import ops
from lowbit.conformance.draw import Draw
from lowbit.conformance.op import Arguments, Expected, register_cases
from lowbit.conformance.oracle import evaluate, widen
from lowbit.conformance.plain import Plain
from lowbit.conformance.roundings import (
    DIVISION_ERROR,
    EXPONENT_ERROR,
    FLOAT32_ROUNDING,
    FUNCTION_ERROR,
    OVERFLOW,
    SMALLEST_NORMAL,
)
from lowbit.ref.merge_attention import formula

# The number of partials, and the shape of out. One Triton launch merges up to eight.
SHAPES = (
    (1, (2, 3, 2, 16)),
    (2, (2, 17, 4, 128)),
    (3, (1, 5, 3, 65)),
    (8, (3, 1, 2, 512)),
    (9, (1, 33, 1, 7)),
    (17, (2, 2, 2, 72)),
    (70, (1, 5, 2, 8)),
    (2, (1, 3, 2, 0)),
    (2, (2, 0, 2, 8)),
)
# The spread and the centre of a row's max_logit over the partials.
MAXIMA = ((0, 0), (1, 0), (1, 0), (3, 1000), (3, -1000), (200, 0), (3, -1e6), (0, -1e37), (1e35, -1e37), (1e35, 1e37))


def cases(draw: Draw) -> Arguments:
    count, shape = draw.sizes(draw.in_turn(*SHAPES), (2, (2, 16, 4, 64)), (4, (4, 1, 8, 128)))
    spread, centre = np.moveaxis(np.resize(draw.random.permutation(MAXIMA), (*shape[:3], 2)), -1, 0)
    far = draw.in_turn(False, True)
    most_keys = draw.in_turn(2**11, 2**11, 2**30)
    spoilt = draw.one_of(None, *range(count))
    partials = []
    for index in range(count):
        sizes = draw.magnitudes((*shape[:3], 1), np.float32, 90) if far else 1.0
        out = draw.floats(shape, np.float32, scale=sizes, non_finite=index == spoilt)
        max_logit = (centre + draw.floats(shape[:3], np.float32, texture="normal", scale=spread)).astype(np.float32)
        exp_sum = (most_keys ** draw.random.random(shape[:3])).astype(np.float32)
        sink = draw.random.random(shape[:3]) < 0.1
        out[sink], exp_sum[sink] = 0, 1
        empty = draw.random.random(shape[:3]) < draw.one_of(0.2, 0.5, 0.9)
        out[empty], max_logit[empty], exp_sum[empty] = 0, -np.inf, 0
        partials.append((out, max_logit, exp_sum))
    if spoilt is not None:  # a weight that underflows must not hide a NaN
        (out, max_logit, exp_sum), best = partials[spoilt], np.max([partial[1] for partial in partials], axis=0)
        out[(max_logit < best - 200) & (exp_sum > 0), :1] = np.nan
    return {"partials": partials}


def expect(partials: Sequence[Sequence[np.ndarray]]) -> list[tuple[Expected, Expected, Expected]]:
    outs, max_logits, exp_sums = (widen(np.stack(field)) for field in zip(*partials))
    out, max_logit, exp_sum = evaluate(formula, outs, max_logits, exp_sums)

    filled = max_logits > -np.inf
    gaps = np.where(filled, max_logit - max_logits, 0)
    shares = np.where(filled, exp_sums * np.exp(-gaps) / exp_sum, 0)
    # Merged two at a time, a partial goes through an exp, a product, a sum and a division for each of the others.
    steps = np.maximum(filled.sum(axis=0) - 1, 0)
    weight_errors = shares * (EXPONENT_ERROR * gaps + steps * (FUNCTION_ERROR + 2 * FLOAT32_ROUNDING))
    total_error = weight_errors.sum(axis=0)
    share_errors = weight_errors + shares * (total_error + steps * (DIVISION_ERROR + 2 * FLOAT32_ROUNDING))
    flushed = SMALLEST_NORMAL * ((1 + exp_sums)[..., None] * np.abs(outs) + 2)
    out_error = np.sum(share_errors[..., None] * np.abs(outs) + flushed, axis=0) * (steps > 0)[..., None]

    unnormalised = np.sum(exp_sums[..., None] * np.nan_to_num(np.abs(outs), posinf=0), axis=0)
    overflows = np.any(unnormalised >= OVERFLOW, axis=-1, keepdims=True)
    return [
        (
            Expected(out, np.float32, out_error, ~np.isfinite(out), overflows, name="out"),
            Expected(max_logit, np.float32, name="max_logit"),
            Expected(exp_sum, np.float32, exp_sum * total_error, name="exp_sum"),
        )
    ]


def plain(given: Plain) -> Arguments:
    heads = given.rows, 1, given.size(4, 32)
    shapes = (*heads, 128), heads, heads
    partials = [[given.normal(*shape, dtype=np.float32) for shape in shapes] for _ in range(2 + given.options)]
    return {"partials": [(out, max_logit, 1 + np.abs(exp_sum)) for out, max_logit, exp_sum in partials]}


AXES = {"partials": "batch q_len heads v_dim|batch q_len heads"}
register_cases(ops.merge_attention, cases, expect, count=2 * len(SHAPES), axes=AXES, plain=plain, tiled={"partials": 0})
