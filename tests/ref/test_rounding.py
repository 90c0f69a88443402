import jax
import numpy as np
import pytest

from lowbit.ref.rounding import divide, round_to_half, rounded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about overflow and NaN

A, B, C = np.random.default_rng(0).standard_normal((3, 50_000), np.float32)


def test_division_by_a_constant_is_correctly_rounded():
    np.testing.assert_array_equal(jax.jit(lambda a: divide(a, 127))(A), A / np.float32(127))


def test_division_is_right_over_the_whole_range():
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 50_000), np.uint32).view(np.float32)
    a[:4], b[:4] = [0, 1, np.inf, 0], [1, 0, 2, 0]
    flushable = np.any([(x != 0) & (np.abs(x) <= 2.0**-126) for x in (a, b, a / b)], axis=0)
    np.testing.assert_array_equal(np.asarray(jax.jit(divide)(a, b))[~flushable], (a / b)[~flushable])


def test_a_rounded_product_does_not_fuse_with_a_sum():
    np.testing.assert_array_equal(jax.jit(lambda a, b, c: rounded(a * b) + c)(A, B, C), A * B + C)


def test_rounding_to_half_keeps_subnormals_and_overflows():
    x = np.ldexp(A, np.arange(len(A)) % 50 - 30)
    np.testing.assert_array_equal(jax.jit(round_to_half)(x), x.astype(np.float16))
