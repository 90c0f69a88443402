"""Deliberately broken shaders, each of which the emulator must report."""

import pytest
import torch

from lowbit.metal_kernels import emulator
from lowbit.metal_kernels.emulator import ShaderFault, compile_shader
from lowbit.metal_kernels.sources import with_instances
from lowbit.metal_kernels.weights import DECODERS

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SHARED = "threadgroup float s[64]; s[i] = x[i];"

RUNTIME_FAULTS = {
    "y[i + 1] = 0;": "out of bounds: write of 4 bytes at offset 256 of buffer 0, which has 256 bytes",
    "y[i] = x[int(i) - 1];": "out of bounds: read of 4 bytes at offset -4 of buffer 1",
    "((device float*)x)[i] = 0;": "out of bounds: write .* read-only",
    "threadgroup float s[63]; threadgroup float* p = s; p[i] = 0;": "out of bounds: write beside a threadgroup",
    "float mine[4] = {}; y[i] = mine[i];": "out of bounds: array index at shader:5",
    "atomic_store_explicit((device atomic_int*)y + 64, 1, memory_order_relaxed);": "out of bounds: write",
    "y[i] = float4(*(device const float4*)(x + 1)).x;": "misaligned",
    "*(device float4*)(y + 1) = float4(1);": "misaligned",
    "y[i] = *(device const float*)((device const uchar*)x + 1);": "misaligned",
    f"{SHARED} y[i] = s[63 - i];": "missing barrier",
    f"{SHARED} y[i] = s[i ^ 1];": "missing barrier",
    f"{SHARED} {BARRIER} y[i] = s[63 - i]; s[i] = 0;": "missing barrier",
    f"{SHARED} simdgroup_barrier(mem_flags::mem_threadgroup); y[i] = s[63 - i];": "missing barrier",
    f"{SHARED} threadgroup_barrier(mem_flags::mem_none); y[i] = s[63 - i];": "missing barrier",
    f"threadgroup float s[65]; s[i] = 0; {BARRIER} y[i] = s[i + 1];": "uninitialised",
    "y[0] = x[i];": "race: write of device memory",
    f"y[i] = 1; {BARRIER} if (y[63 - i] == 0) y[i] = 2;": "race: read of device memory",
    f"if (i > 40) return; {BARRIER}": "divergent barrier",
    "if (i % 2) y[i] = simd_sum(x[i]);\nelse y[i] = simd_max(x[i]);": "divergent SIMD",
    "simdgroup_float8x8 m(1.0f); if (i < 8) simdgroup_multiply(m, m, m);": "lacks some of its 32 lanes",
    "y[i] = 1 / i;": "integer division by zero",
    "threadgroup float s[8193]; s[i] = 0;": "limit: 32784 bytes of threadgroup memory",
}

# (at program scope, in the kernel): the message
COMPILE_FAULTS = {
    ("", "threadgroup float* p = y;"): r"'threadgroup float \*' .* 'device float \*'",
    ("", "constant float* p = x;"): r"'const constant float \*' .* 'const device float \*'",
    ("", "thread float* p = (thread float*)y;"): "mismatching address spaces",
    ("void f(device float* p) {}", "float v; f(&v);"): "no matching function",
    ("", "float* p = y;"): "shader:5: error: a pointer or reference needs an address space",
    ("constexpr int N = 4;", ""): "shader:2: error: .* constant address space",
    ("namespace n { float table[2] = {1, 2}; }", ""): "constant address space",
    ("void f() { threadgroup float s[4]; }", ""): "must be declared in a kernel",
    ("struct A {}; struct B : A {};", ""): "no derived classes",
    ("", "auto f = [&](int a) { return a; };"): "no lambdas",
    ("", "if constexpr (true) {}"): r"before C\+\+17",
    ("", "double d = x[i];"): "double",
    ("", "long long n = 0;"): "no long long",
    ("", "float fragment = 0;"): "named vertex or fragment",
    ("", "goto end; end:;"): "no goto",
    ("", "bfloat b = x[i];"): "bfloat",
    ("", "half h = bfloat(x[i]);"): "deleted",
    ("", "y[i] = half(x[i]) * bfloat(x[i]);"): "deleted",
    ("", "float4 f = int4(1);"): "no viable conversion",
    ("", "y[i] = simd_sum(long(i));"): "no matching function",
    ("", "y[i] = max(1, 2u);"): "ambiguous",
    ("// café", ""): "ASCII",
}

PARAMETER_FAULTS = {
    "uint2 a [[thread_position_in_grid]], uint b [[threads_per_grid]]": "same number of components",
    "device float* a [[buffer(0)]], device float* b [[buffer(0)]]": "index 0 is repeated",
    "device float* a [[buffer(31)]]": "31 buffers at most",
    "uint a [[sample_id]]": "cannot bind",
    "float a [[buffer(0)]]": "device or constant pointer",
}


@pytest.mark.parametrize("body", RUNTIME_FAULTS)
def test_a_fault_names_the_kernel_the_cause_and_the_thread(run_snippet, body):
    with pytest.raises(ShaderFault, match=rf"^snippet: .*{RUNTIME_FAULTS[body]}.*\(thread \d+, 0, 0 of the grid\)"):
        run_snippet(body)


@pytest.mark.parametrize(("header", "body"), COMPILE_FAULTS)
def test_what_apples_compiler_rejects_is_a_syntax_error(run_snippet, header, body):
    with pytest.raises(SyntaxError, match=COMPILE_FAULTS[header, body]):
        run_snippet(body, header=header)


@pytest.mark.parametrize("parameters", PARAMETER_FAULTS)
def test_bad_parameters_name_the_kernel(parameters):
    with pytest.raises(SyntaxError, match=f"^broken: .*{PARAMETER_FAULTS[parameters]}"):
        compile_shader(f"kernel void broken({parameters}) {{}}")


@pytest.mark.parametrize(
    "body",
    [
        f"{SHARED} {BARRIER} y[i] = s[i ^ 33];",
        f"{SHARED} simdgroup_barrier(mem_flags::mem_threadgroup); y[i] = s[i ^ 1];",
        "y[i] = x[i]; threadgroup_barrier(mem_flags::mem_device); const float other = y[i ^ 33];\n"
        "threadgroup_barrier(mem_flags::mem_device); y[i] = other;",
    ],
)
def test_the_right_barrier_is_enough(run_snippet, body):
    x = torch.arange(64.0) // 2 % 16 * 2 + (torch.arange(64) % 2)
    assert run_snippet(body, x).equal(x[torch.arange(64) ^ 1])


def test_no_barrier_orders_two_threadgroups(run_snippet):
    body = "y[i] = 1; threadgroup_barrier(mem_flags::mem_device); if (y[127 - i] == 7) y[i] = 0;"
    with pytest.raises(ShaderFault, match="race"):
        run_snippet(body, torch.zeros(128))


def test_the_gap_between_the_rows_of_a_view_is_out_of_bounds():
    fill = compile_shader("kernel void fill(device float* y, uint i [[thread_position_in_grid]]) { y[i] = 1; }").fill
    buffer = torch.zeros(2, 8)
    fill(buffer[:, :4], threads=4)
    with pytest.raises(ShaderFault, match=r"offset 16 .* gap"):
        fill(buffer[:, :4], threads=5)
    assert buffer.sum() == 4


def test_a_stack_overflow_leaves_the_process_and_the_kernel_usable(run_snippet):
    header = "uint depth(float n) { return n == 0 ? 0 : 7 % (depth(n - 1) + 2); }"
    for _ in range(2):
        with pytest.raises(ShaderFault, match="stack overflow"):
            run_snippet("y[i] = depth(x[i]);", torch.full((64,), 1e7), header)
    assert run_snippet("y[i] = depth(x[i]);", torch.ones(64), header).eq(1).all()


def test_an_endless_loop_is_stopped(run_snippet):
    with pytest.raises(ShaderFault, match="limit: one threadgroup ran for more than"):
        run_snippet("while (x[i] == 0) y[i] += 1;", time_limit=0.05)


@pytest.mark.parametrize("barrier", range(2))
def test_each_barrier_of_the_tiled_matmul_is_missed(barrier):
    before, gemm = with_instances("linear.metal", [("gemm", (DECODERS["q8_0", False], "float"))]).split("void gemm")
    parts = gemm.split(BARRIER)
    assert len(parts) == 3
    gemm = BARRIER.join([*parts[:barrier], parts[barrier] + parts[barrier + 1], *parts[barrier + 2 :]])
    gemm = emulator.compile_shader(f"{before}void gemm{gemm}").gemm_Run_format_q8_0_float
    data, x, y, unused = torch.zeros(4, 68, dtype=torch.uint8), torch.ones(32, 64), torch.ones(32, 4), torch.ones(1)
    shape = [32, 4, 64, 1, 1, 64, 4, 1, *8 * [0]]
    with pytest.raises(ShaderFault, match="missing barrier"):
        gemm(data, *5 * [unused], [4, 64, 5, 0], x, unused, unused, y, shape, unused, [0, 0, 32, 1], threads=128)
