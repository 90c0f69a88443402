"""The emulator's <metal_stdlib> and its translation of the language, held to torch."""

import math

import pytest
import torch

from lowbit.metal_kernels.emulator import compile_shader

X = torch.randn(96, generator=torch.Generator().manual_seed(0))  # a full threadgroup, and one of 32 threads
SIMDS, INDEX = X.view(3, 32), torch.arange(96)
LANE = INDEX % 32


def across_lanes(values):
    return values.repeat_interleave(32)


EXACT = {
    "simd_max(x[i])": across_lanes(SIMDS.amax(1)),
    "simd_min(float2(x[i], -x[i])).y": across_lanes(-SIMDS.amax(1)),
    "simd_sum(i)": across_lanes(INDEX.view(3, 32).sum(1)),
    "simd_prefix_exclusive_sum(i)": INDEX.view(3, 32).cumsum(1).flatten() - INDEX,
    "simd_prefix_inclusive_sum(i)": INDEX.view(3, 32).cumsum(1).flatten(),
    "simd_shuffle(x[i], 31 - i % 32)": SIMDS.flip(1).flatten(),
    "simd_shuffle_xor(float2(0, x[i]), 1).yx.x": X[INDEX ^ 1],
    "simd_shuffle_down(i, 3)": INDEX + 3 * (LANE < 29),
    "simd_shuffle_up(i, 3)": INDEX - 3 * (LANE >= 3),
    "simd_shuffle_and_fill_down(i, 100 + i, 3)": torch.where(LANE < 29, INDEX + 3, INDEX + 71),
    "simd_shuffle_and_fill_up(i, 100 + i, 3)": torch.where(LANE >= 3, INDEX - 3, INDEX + 129),
    "simd_broadcast_first(i)": INDEX - LANE,
    "popcount(ulong(simd_ballot(x[i] > 0)))": across_lanes((SIMDS > 0).sum(1)),
    "simd_any(i == 40) + 2 * simd_all(i < 40) + 4 * simd_is_first()": across_lanes(torch.tensor([2, 1, 0]))
    + 4 * (LANE == 0),
    "quad_sum(i) + quad_broadcast(i, 1)": INDEX // 4 * 20 + 7,
    "simd_shuffle_and_fill_up(i, 100 + i, 1, 4)": torch.where(INDEX % 4 > 0, INDEX - 1, INDEX + 103),
    "as_type<ushort>(3 * bfloat(x[i])) >> 15": X < 0,
    "i % 2 ? bfloat(x[i]) : 0": X.bfloat16() * (INDEX % 2),
    "(i % 2 ? *(device const float2*)x : float2(1, 2)).y": torch.where(INDEX % 2 > 0, X[1], 2),
    "float2x2(half2x2(x[i]))[1].y + fmax(0, float2(-1)).x": X.half(),
    "bfloat(x[i]) * bfloat(x[i])": X.bfloat16() * X.bfloat16(),
    "bfloat(x[i]) + 1.5bf": X.bfloat16() + 1.5,
    "half(x[i] * 1e-6f)": (X * 1e-6).half(),
    "half(bfloat(x[i]))": X.bfloat16().half(),
    "nudged(x[i])": (X + 1e4) - 1e4,
    "table[i % 2]": 1 + INDEX % 2,
    "clz(i)": torch.tensor([32 - int(i).bit_length() for i in INDEX]),
    "1u << i": 2.0**LANE,
    "(uchar2(1) << uchar2(i)).x": 2 ** (INDEX % 8),
    "float4(float2(1, x[i]), 3, 4).abgr.z": X,
    "float4(*(device const packed_float4*)(x + 1)).w": X[4].expand(96),
    "(float2x2(float2(1, 2), float2(3, 4)) * float2(i, 1)).y": 2 * INDEX + 4,
    "select(float2(0), float2(1), float2(x[i]) > 0).y": X > 0,
    "numeric_limits<short>::lowest() + numeric_limits<uchar>::max()": torch.full((96,), -32768 + 255),
    "numeric_limits<bfloat>::max()": torch.full((96,), torch.finfo(torch.bfloat16).max),
}
CLOSE = {
    "precise::sin(x[i] * 1e6f)": torch.sin((X * 1e6).double()),
    "precise::tanh(x[i] * 100)": torch.tanh(X * 100),
    "exp2(float2(x[i])).y": torch.exp2(X),
    "rsqrt(abs(x[i]))": X.abs().rsqrt(),
    "cospi(x[i])": torch.cos(math.pi * X.double()),
    "simd_sum(x[i])": across_lanes(SIMDS.sum(1)),
    "mix(1.0f, 3.0f, saturate(x[i]))": 1 + 2 * X.clamp(0, 1),
}


@pytest.fixture(scope="module")
def values(evaluate):
    header = """
      constant float table[] = {1, 2};
      template <typename T> T nudged(T x) { return (x + 1e4) - 10000.; }  // in float, as Metal has no double"""
    return evaluate([*EXACT, *CLOSE], X, header)


@pytest.mark.parametrize("expression", EXACT)
def test_exact_functions(values, expression):
    assert values[expression].equal(EXACT[expression].float())


@pytest.mark.parametrize("expression", CLOSE)
def test_rounded_functions(values, expression):
    torch.testing.assert_close(values[expression], CLOSE[expression].float())


def test_a_reduction_covers_only_the_active_lanes(run_snippet):
    assert run_snippet("if (i % 32 >= 27) y[i] = simd_sum(1.0f);", X).equal(5.0 * (LANE >= 27))


@pytest.mark.parametrize("body", ["y[i] = x[i] * x[i] - 1;", "y[i] = (float2(x[i]) * x[i] - 1.0f).y;"])
def test_products_are_fused_unless_the_pragma_says_otherwise(run_snippet, body):
    assert run_snippet(body, X).equal((X.double() ** 2 - 1).float())
    assert run_snippet(body, X, "#pragma METAL fp contract(off)").equal(X * X - 1)


def test_atomics_do_not_race(run_snippet):
    body = """
      threadgroup atomic_uint count;
      if (i % 64 == 0) atomic_store_explicit(&count, 0, memory_order_relaxed);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const uint before = atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
      atomic_fetch_add_explicit((device atomic_float*)y, float(before), memory_order_relaxed);"""
    assert run_snippet(body, X)[0] == sum(range(64)) + sum(range(32))


@pytest.mark.parametrize(
    ("name", "dtype"), [("float", torch.float32), ("half", torch.half), ("bfloat", torch.bfloat16)]
)
def test_simdgroup_matrices(name, dtype):
    library = compile_shader("""
        #include <metal_stdlib>
        using namespace metal;
        template <typename T> [[kernel]] void product(device const T* x, device float* y) {
          simdgroup_matrix<T, 8, 8> a, b;
          simdgroup_float8x8 sum(2.0f);
          simdgroup_load(a, x, 16);
          simdgroup_load(b, x, 16, ulong2(8, 1), true);
          simdgroup_multiply_accumulate(sum, a, b, sum);
          simdgroup_store(sum, y);
        }
        template [[host_name("float_product"), kernel]] decltype(product<float>) product<float>;
        template [[host_name("half" "_product")]] kernel void product<half>(device const half*, device float*);
        template [[host_name("bfloat_product")]] kernel void product(device const bfloat* x, device float* y);""")
    x, y = torch.randint(-9, 9, (9, 16), generator=torch.Generator().manual_seed(0)), torch.empty(8, 8)
    getattr(library, f"{name}_product")(x.to(dtype), y, threads=32)
    assert y.equal(x[:8, :8] @ x[1:, 8:].T + 2 * torch.eye(8))
