"""The criteria that kernel tests commonly use, on the plain inputs that they commonly draw."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from lowbit.arrays import to_torch
from lowbit.conformance.backends import Backend
from lowbit.conformance.case import Case
from lowbit.conformance.draw import FLOAT_DTYPES, Draw
from lowbit.conformance.op import Expected
from lowbit.conformance.ops import OPS
from lowbit.conformance.oracle import widen
from lowbit.conformance.plain import Plain
from lowbit.conformance.runner import expectation

ROWS, SHAPE = 8, (16, 512)


def _allclose(actual: np.ndarray, wanted: np.ndarray) -> bool:
    return np.allclose(widen(actual), widen(wanted), rtol=1e-2, atol=1e-2)


def _assert_close(actual: np.ndarray, wanted: np.ndarray) -> bool:
    try:
        torch.testing.assert_close(to_torch(actual), to_torch(wanted))
    except AssertionError:
        return False
    return True


def _nmse(actual: np.ndarray, wanted: np.ndarray) -> bool:
    return bool(np.sum((widen(actual) - widen(wanted)) ** 2) <= 5e-4 * np.sum(widen(wanted) ** 2))


CRITERIA: dict[str, Callable[[np.ndarray, np.ndarray], bool]] = {
    "allclose(1e-2)": _allclose,
    "assert_close": _assert_close,
    "NMSE 5e-4": _nmse,
}


def failed_criteria(backend: Backend, op: str, format: str, seed: int) -> list[str]:
    """Those that reject the backend in any of six cases: each dtype, with the op's options off and on."""
    pairs = []
    for case, expected in _plain_cases(op, format, seed):
        outputs = OPS[op].observe(backend.call(case), case.arguments)
        pairs += [(actual, wanted.value.astype(wanted.dtype)) for actual, wanted in zip(outputs, expected)]
    return [name for name, accepts in CRITERIA.items() if not all(accepts(*pair) for pair in pairs)]


@functools.lru_cache(16)
def _plain_cases(op: str, format: str, seed: int) -> list[tuple[Case, tuple[Expected, ...]]]:
    draw, plain = Draw(seed, op, format, 0), OPS[op].plain
    if plain is None:
        return []
    cases = [
        Case(op, format, "plain", plain(Plain(draw, dtype, ROWS, SHAPE, options)))
        for dtype in FLOAT_DTYPES
        for options in (False, True)
    ]
    return [(case, expectation(case)[0]) for case in cases]
