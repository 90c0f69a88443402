import jax
import numpy as np

from lowbit import QuantizedTensor, ref

RANDOM = np.random.default_rng(0)
# Small integers, so that every sum is exact.
DENSE = RANDOM.integers(-8, 9, (4, 5, 32)).astype(np.float32)
X = RANDOM.integers(-8, 9, (3, 32)).astype(np.float32)


def packed(dense):
    """As int8 with a table of integers, which holds any shape."""
    data, absmax = (dense + 128).astype(np.uint8), np.ones(-(-dense.size // 64), np.float32)
    code = np.arange(-128, 128, dtype=np.float32)
    return QuantizedTensor.from_codes(data, "int8", dense.shape, absmax=absmax, block_size=64, code=code)


def test_linear_under_jit_vmap_and_grad():
    w, bias = packed(DENSE[0]), np.arange(5, dtype=np.float32)
    np.testing.assert_array_equal(jax.jit(jax.vmap(ref.linear, (0, None, None)))(X, w, bias), X @ DENSE[0].T + bias)
    for_x, for_bias = jax.grad(lambda x, bias: ref.linear(x, w, bias).sum(), (0, 1))(X, bias)
    np.testing.assert_array_equal(for_x, np.tile(DENSE[0].sum(axis=0), (3, 1)))
    np.testing.assert_array_equal(for_bias, np.full(5, 3))


def test_vmap_runs_over_stacked_weights():
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *map(packed, DENSE))
    np.testing.assert_array_equal(jax.vmap(ref.linear, (None, 0))(X, stacked), X @ DENSE.swapaxes(1, 2))


def test_absent_experts_give_zeros_whatever_the_input():
    x, experts = X.copy(), np.array([[2, 2], [-1, 4], [2**32 + 1, 0]])
    x[1] = np.nan
    zeros = np.zeros(5)
    expected = [[DENSE[2] @ x[0]] * 2, [zeros] * 2, [zeros, DENSE[0] @ x[2]]]
    np.testing.assert_array_equal(ref.expert_linear(x, packed(DENSE), experts), expected)
    gradient = jax.grad(lambda x: ref.expert_linear(x, packed(DENSE), experts).sum())(x)
    np.testing.assert_array_equal(gradient, [2 * DENSE[2].sum(axis=0), np.zeros(32), DENSE[0].sum(axis=0)])


def test_each_slot_may_have_its_own_input():
    y = ref.expert_linear(X[None], packed(DENSE), np.array([[3, 0, 1]], np.uint8))
    np.testing.assert_array_equal(y[0], [DENSE[3] @ X[0], DENSE[0] @ X[1], DENSE[1] @ X[2]])


def test_rows_of_a_table_format_cross_blocks():
    dense = DENSE[0, :, :23]
    decoded = ref.dequantize(packed(dense), rows=np.array([4, 2**32 + 1, -1, 2]))
    np.testing.assert_array_equal(decoded, [dense[4], np.zeros(23), np.zeros(23), dense[2]])
