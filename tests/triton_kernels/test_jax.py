"""The kernels on JAX arrays, under JAX's transformations. The suite's `triton_jax` backend checks their values."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("triton")

import triton
import triton.language as tl

import lowbit
from lowbit import ref
from lowbit import triton_kernels as tk
from lowbit.ops import OPS
from lowbit.triton_kernels.launch import overriding
from lowbit.triton_kernels.matmul import slabs


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, expected)


STACK, FREQUENCIES = ref.quantize(normal(3, 64, 64) / 8, "q8_0"), lowbit.rope_frequencies(8, 100)
CALLS = {
    "linear": lambda m, x: m.linear(x.reshape(-1, 64), STACK[0], normal(64)),
    "joint_linear": lambda m, x: m.joint_linear(x.reshape(-1, 64), [STACK[0], STACK[1]]),
    "expert_linear": lambda m, x: m.expert_linear(x.reshape(2, 64), STACK, np.array([[0, 2], [1, 5]])),
    "attention": lambda m, x: m.attention(x, x[:, :, :1], x[:, :, 1:], last=np.array([0, 3, 3, 2])),
    "merge_attention": lambda m, x: m.merge_attention([(y, y[..., 0], 1 + y[..., 1] ** 2) for y in (x, -x)]),
    "softmax_topk": lambda m, x: m.softmax_topk(x, 3)[0],
    "rope_into_cache": lambda m, x: m.rope_into_cache(
        x, x, -x, x, x, np.arange(4) - 1, np.array([[7], [9]]), FREQUENCIES
    ),
}


@pytest.mark.parametrize("op", CALLS)
def test_vmap_and_grad_agree_with_the_reference(op):
    def transformed(module):
        loss = lambda x: sum((each**2).sum() for each in jax.tree.leaves(CALLS[op](module, x)))  # noqa: E731
        return jax.vmap(lambda x: (CALLS[op](module, x), jax.grad(loss)(x)))

    xs = normal(3, 2, 4, 2, 8)
    close(jax.jit(transformed(tk))(xs), jax.jit(transformed(ref))(xs))
    assert "while" not in jax.jit(jax.vmap(lambda x: CALLS[op](tk, x))).lower(xs).as_text()


def test_vmap_keeps_each_pool_of_pages_apart_and_shares_one_among_queries():
    options, table = {"key_format": "float16", "value_format": "float16"}, np.zeros((1, 1), np.int32)

    def call(m, xs):
        pools = jnp.zeros((2, 1, 1, 2048), jnp.int16)
        keys, _ = jax.vmap(lambda x, pool: m.write_pages(x, x, pool, pool, table, np.array([0]), **options))(xs, pools)
        attend = jax.vmap(lambda x: m.paged_attention(x, keys[1], keys[1], table, np.ones(1, np.int32), **options))
        return keys, attend(xs)

    close(call(tk, normal(2, 1, 1, 1, 32)), call(ref, normal(2, 1, 1, 1, 32)))


@pytest.mark.parametrize(("format", "options"), [("q8_0", {}), ("nf4", {"nested": True})])
def test_a_stack_is_made_scanned_and_mapped(format, options):
    stack, x = jax.vmap(lambda x: tk.quantize(x, format, **options))(normal(3, 64, 64) / 8), normal(2, 64)
    assert stack.shape == (3, 64, 64) and not any(leaf.dtype.kind == "f" for leaf in jax.tree.leaves(stack))

    def uses(m):
        scanned = jax.lax.scan(lambda x, w: (m.linear(x, w), None), x, stack)[0]
        return scanned, jax.vmap(m.linear, (None, 0))(x, stack), m.expert_linear(x, stack, np.array([[2], [1]]))

    close(uses(tk), uses(ref))


def test_the_backward_pass_keeps_no_decoded_weights():
    _, backward = jax.vjp(lambda x: tk.linear(x, STACK[0]), normal(2, 64))
    assert all(kept.dtype == np.uint8 or kept.size < 64 * 64 for kept in jax.tree.leaves(backward))


def test_scales_are_trained_only_on_purpose():
    w, x = ref.quantize(normal(8, 64), "nf4").trainable("absmax"), normal(2, 64)
    ours, theirs = (jax.grad(lambda w, m=m: m.linear(x, w).sum(), allow_int=True)(w).held() for m in (tk, ref))
    close(ours["absmax"], theirs["absmax"])
    assert np.any(ours["absmax"]) and ours["code"].dtype == jax.dtypes.float0


def test_a_cache_is_written_in_place_only_if_donated():
    new, keys, values = normal(1, 1, 1, 8), jnp.zeros((1, 4, 1, 8)), jnp.zeros((1, 4, 1, 8))

    def step(keys, values):
        return tk.rope_into_cache(new, new, new, keys, values, np.array([2]), np.array([0]), FREQUENCIES)[1:]

    close(step(keys, values)[1][:, 2], new[:, 0])
    assert not keys.any() and not values.any()
    address = keys.unsafe_buffer_pointer()
    donated = jax.jit(step, donate_argnums=(0, 1))
    assert " copy(" not in donated.lower(keys, values).compile().as_text().replace(" copy(%constant", "")
    assert donated(keys, values)[0].unsafe_buffer_pointer() == address


def test_slabs_of_a_joint_result_go_through_xla_dots(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_WEIGHTS", 64 * 128)
    weights, x = [ref.quantize(normal(n, 64, seed=n), "q8_0") for n in (300, 5)], normal(3, 64)
    with overriding(kernel="slabs"):
        for biases in (None, [normal(300), normal(5)]):
            close(tk.joint_linear(x, weights, biases), ref.joint_linear(x, weights, biases))
        assert jax.jit(tk.joint_linear).lower(x, weights).as_text().count("dot_general") == 4


@triton.jit
def add_counts(y, counts, table, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i) + tl.load(counts + i) + tl.load(table + i))


@pytest.fixture
def own_op():
    @lowbit.op(mutates=["seen"])
    def tally(x: lowbit.Array, seen: lowbit.Array, block: int = 4) -> lowbit.Spec:
        return lowbit.Spec(x.shape, x.dtype)

    @tally.implement("triton")
    def plan_tally(plan, y, x, seen, block):
        zeros, table = plan.copy(plan.empty([4], "int32"), None), plan.constant(np.arange(4, dtype=np.float32))
        plan.copy(seen.view([2, 2], [1, 2]), x)
        plan.launch(add_counts, (1,), plan.copy(y, x), zeros, table, BLOCK=block)

    yield tk.tally
    del OPS["tally"], tk.tally


def test_an_op_of_your_own_needs_no_further_code(own_op):
    xs = normal(3, 2, 2)
    y, seen = jax.vmap(own_op, (0, None))(xs, jnp.zeros((2, 2), jnp.float16))
    close(y, xs + np.arange(4).reshape(2, 2))
    np.testing.assert_array_equal(seen, xs.swapaxes(1, 2).astype(jnp.float16))
    with pytest.raises(NotImplementedError, match='comes from a "ref" implementation'):
        jax.grad(lambda x: own_op(x, x)[0].sum())(xs[0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the interpreter checks addresses")
def test_an_error_in_the_interpreter_reaches_the_caller(own_op):
    with pytest.raises(Exception, match="add_counts loads outside its tensors"):
        jax.block_until_ready(own_op(normal(2, 2), normal(2, 2), block=4096))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize("rows", [1, 16, 300])
def test_a_command_buffer_follows_its_arguments(rows):
    """Clusters, dependent launch, tensor maps and a Gemm, on new addresses each time."""
    w = tk.quantize(normal(4096, 4096) / 64, "q8_0")

    def chain(x):
        for _ in range(6):
            heads = tk.linear(x, w).reshape(1, rows, 32, 128)
            x = tk.attention(heads, heads, heads).reshape(x.shape)
        return x

    inputs = [normal(rows, 4096, seed=seed).astype(jnp.bfloat16) for seed in range(4)]
    for x, got in zip(inputs, list(map(jax.jit(chain), inputs))):
        np.testing.assert_array_equal(got, chain(x))


def test_bad_calls_are_named():
    x = normal(2, 64)
    with pytest.raises(TypeError, match="out must be None"):
        tk.linear(x, STACK[0], out=x)
    with pytest.raises(TypeError, match="w holds a torch tensor, but other arguments are JAX arrays"):
        tk.linear(x, STACK[0].to("cpu"))
    with pytest.raises(ValueError, match="x has 32 features"):
        jax.jit(tk.linear)(x[:, :32], STACK[0])


def test_a_huge_numpy_index_stays_out_of_range():
    with jax.disable_jit():
        assert not tk.dequantize(STACK[0], rows=np.array([2**32 + 1])).any()


def test_torch_is_not_needed():
    code = """
import sys
sys.modules["torch"] = None
import jax
from lowbit import triton_kernels as tk
w = tk.quantize(jax.numpy.ones((2, 64)), "nf4")
assert jax.jit(tk.linear)(jax.numpy.ones(64), w).tolist() == [64, 64]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_on_four_devices():
    file, devices = (
        Path(__file__).with_name("jax_on_four_devices.py"),
        {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", file], env=os.environ | devices, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("m", "n"), [(130, 1), (1, 130)])
def test_a_product_with_a_vector_rounds_only_its_sum(m, n):
    x, w = normal(m, 32).astype(jnp.bfloat16), ref.quantize(normal(n, 32, seed=1), "q8_0")
    decoded = np.asarray(ref.dequantize(w).astype(jnp.bfloat16), np.float64)
    with overriding(kernel="slabs"):
        y = tk.linear(x, w)
    np.testing.assert_array_equal(y, (np.asarray(x, np.float64) @ decoded.T).astype(y.dtype))
