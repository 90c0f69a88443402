"""What shaders that were not written for torch need."""

import pytest
import torch

from lowbit.metal_kernels.emulator import ShaderFault, compile_shader, counting

X = torch.arange(64.0)

REVERSE = """
    #include <metal_stdlib>
    using namespace metal;
    constant float factor [[function_constant(10 + 1)]];
    constant bool negate [[function_constant(12)]];
    constant bool keep = !negate;
    void twice(float x, thread float& y) { y = 2 * x; }
    template <void (*apply)(float, thread float&)>
    kernel void reverse(device float* y, device const float* x, threadgroup float* shared [[threadgroup(0)]],
                        uint i [[thread_position_in_grid]]) {
      float mine;
      apply(x[i], mine);
      shared[i] = mine;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      y[i] = (keep ? 1 : -1) * shared[63 - i] * (is_function_constant_defined(factor) ? factor : 1);
    }
    template [[host_name("doubled")]] kernel decltype(reverse<twice>) reverse<twice>;
    kernel void other(device float* y) {}"""


@pytest.mark.parametrize(("constants", "factor"), [({"negate": True, "factor": 0.25}, -0.5), ({"negate": False}, 2)])
def test_function_constants_threadgroup_arguments_and_function_pointers(constants, factor):
    library, y = compile_shader(REVERSE, constants=constants, kernels=["doubled"]), torch.empty(64)
    library.doubled(y, X, threadgroup_memory=[256])
    assert y.equal(factor * X.flip(0)) and dir(library) == ["doubled"]


@pytest.mark.parametrize(
    ("memory", "error", "message"),
    [
        ([256], ShaderFault, "unset function constant"),
        ([252], ShaderFault, "out of bounds: write beside a threadgroup"),
        ([2**15 + 16], ShaderFault, "limit: 32784 bytes"),
        ([], TypeError, r"no length for threadgroup\(0\)"),
        ([-1], ValueError, "sizes in bytes"),
    ],
)
def test_what_the_host_leaves_out_is_named(memory, error, message):
    with pytest.raises(error, match=f"^doubled: .*{message}"):
        compile_shader(REVERSE).doubled(torch.empty(64), X, threadgroup_memory=memory)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"constants": {"negated": True}}, ValueError, "function constants are: factor, negate"),
        ({"constants": {"negate": "1"}}, TypeError, "a bool or a finite number"),
        ({"kernels": ["reverse"]}, ValueError, "no such kernel"),
        ({"kernels": "doubled"}, TypeError, "must be a list"),
        ({"language": "2.4"}, ValueError, "must be one of"),
        ({"include": ["no such folder"]}, NotADirectoryError, "not a folder"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        compile_shader(REVERSE, **options)


def test_a_header_in_metal_4_with_text_that_is_not_ascii(tmp_path, run_snippet):
    header = """// Copyright © nobody
      template <typename T> struct Box {
        T value;
        Box(T value) thread : value(value) {}
        Box(T value) threadgroup : value(0) {}
        Box(T value) constant : value(0) {}
        METAL_FUNC T get() const thread { return value; }
        METAL_FUNC T get() const threadgroup { return 0; }
      };
      template <typename T> struct Widens : metal::bool_constant<metal::is_convertible_v<T, float>> {};
      template <typename T> T floored(T x) {
        if constexpr (Widens<T>::value) return [](T y) { return __metal_floor(y, __METAL_FAST_MATH__); }(x);
        return 0;
      }"""
    (tmp_path / "box.h").write_text(header, encoding="utf-8")
    call = "const Box<float> box = Box<float>(x[i] / 2); y[i] = floored(box.get());", X, '#include "box.h"'
    assert run_snippet(*call, include=[tmp_path], language="4.0").equal(X // 2)
    with pytest.raises(SyntaxError, match=r"box\.h:10: error: Metal 3\.2 has no derived classes"):
        run_snippet(*call, include=[tmp_path], language="3.2")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("threadgroup float s[64]; s[i] = x[i]; y[i] = s[uint(x[i]) ^ 1]; s[i] = 0;", X[torch.arange(64) ^ 1]),
        ("y[i] = (*(device const float2*)(x + 1)).y;", X[2].expand(64)),
        ("if (i > 40) return; threadgroup_barrier(mem_flags::mem_none); y[i] = 1;", (X <= 40).float()),
    ],
)
def test_what_apples_gpus_let_pass_runs_unless_strict(run_snippet, body, expected):
    assert run_snippet(body, X, strict=False).equal(expected)
    with pytest.raises(ShaderFault):
        run_snippet(body, X)


def test_an_overrun_is_a_fault_even_when_not_strict(run_snippet):
    with pytest.raises(ShaderFault, match="out of bounds"):
        run_snippet("y[i] = x[i + 1];", strict=False)


def test_a_lanes_elements_are_where_mlx_takes_them_to_be(run_snippet):
    lane = torch.arange(64) % 32
    quad = lane // 4
    rows, columns = (quad & 4) + lane // 2 % 4, (quad & 2) * 2 + lane % 2 * 2
    y = run_snippet("simdgroup_float8x8 m; simdgroup_load(m, x); y[i] = m.thread_elements()[1];", X)
    assert y.equal(8.0 * rows + columns + 1)


def test_counts_add_up_over_threads_and_threadgroups(run_snippet):
    body = """
      threadgroup float s[64];
      s[i % 64] = x[i] + x[i ^ 1];
      threadgroup_barrier(mem_flags::mem_threadgroup);
      simdgroup_float8x8 m;
      simdgroup_load(m, s);
      simdgroup_multiply(m, m, m);
      y[i] = m.thread_elements()[0];"""
    with counting() as launches:
        run_snippet(body, torch.ones(128))
    ((_, kernel, counts),) = launches
    assert (kernel, counts.loaded[:2], counts.stored[:2]) == ("snippet", [0, 1024], [512, 0])
    assert (counts.threadgroup_loaded, counts.threadgroup_stored, counts.threadgroup_memory) == (1024, 512, 256)
    assert (counts.threadgroups, counts.barriers, counts.matrix_products) == (2, 2, 4)
