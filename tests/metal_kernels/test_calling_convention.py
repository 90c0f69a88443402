"""The emulator binds arguments and lays out grids as torch/csrc/mps/Module.cpp does."""

import numpy as np
import pytest
import torch

from lowbit.metal_kernels.emulator import ShaderFault, compile_shader


@pytest.fixture(scope="module")
def library():
    return compile_shader("""
        #include <metal_stdlib>
        kernel void copy_bytes(device uchar* to, constant uchar* from, uint i [[thread_position_in_grid]]) {
          to[i] = from[i];
        }
        kernel void second(device float* to [[buffer(1)]], constant float& from) { *to = from; }
        kernel void places(device uint4* to, uint2 at [[thread_position_in_grid]], uint2 grid [[threads_per_grid]],
                           uint2 size [[threads_per_threadgroup]], ushort lane [[thread_index_in_simdgroup]],
                           uint simd [[simdgroup_index_in_threadgroup]]) {
          to[at.y * grid.x + at.x] = uint4(size, simd, lane);
        }""")


@pytest.mark.parametrize(
    ("argument", "cast", "expected"),
    [
        (-3, None, np.int64(-3)),
        (True, None, np.int64(1)),
        (0.1, None, np.float32(0.1)),
        ([1, 2**40], None, np.array([1, 2**40])),
        ((0.5, 2), None, np.float32([0.5, 2])),
        (torch.tensor(0.1, dtype=torch.float64), None, np.float32(0.1)),
        (torch.arange(4, dtype=torch.int16)[1:], "int8", np.int16([1, 2, 3])),
        ([1, -2], "int32", np.int32([1, -2])),
        (2.75, "int16", np.int16(2)),
        (3, {1: "fp16"}, np.float16(3)),
        (3, {0: "fp16"}, np.int64(3)),
    ],
)
def test_the_bytes_that_an_argument_binds(library, argument, cast, expected):
    seen = torch.empty(expected.nbytes, dtype=torch.uint8)
    library.copy_bytes(seen, argument, arg_casts=cast)
    assert seen.numpy().tobytes() == expected.tobytes()
    with pytest.raises(ShaderFault, match="out of bounds: read"):
        library.copy_bytes(torch.empty(expected.nbytes + 1, dtype=torch.uint8), argument, arg_casts=cast)


@pytest.mark.parametrize("argument", [None, b"1", [], [1, 0.5], np.int32(1), np.ones(1), torch.ones(1).double()])
def test_arguments_that_torch_cannot_bind(library, argument):
    with pytest.raises(TypeError, match="copy_bytes: argument 1"):
        library.copy_bytes(torch.empty(1), argument)


def test_a_parameter_without_an_index_takes_the_first_free_one(library):
    result = torch.zeros(1)
    library.second(2.5, result)
    assert result == 2.5


def test_groups_at_the_far_edges_are_smaller(library):
    places = torch.zeros(5, 20, 4, dtype=torch.int32)
    library.places(places, threads=(20, 5), group_size=(16, 4))
    assert places[3, 2].tolist() == [16, 4, 1, 18]
    assert places[3, 18].tolist() == [4, 4, 0, 14]
    assert places[4, 19].tolist() == [4, 1, 0, 3]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((), {}, TypeError, r"no argument for buffer\(1\)"),
        ((1,), {"threads": 0}, ValueError, "all positive"),
        ((1,), {"threads": (1, 1), "group_size": 1}, ValueError, "same number of sizes"),
        ((1,), {"arg_casts": "int64"}, ValueError, "cast"),
        ((torch.ones(1, device="meta"),), {}, ValueError, "takes CPU tensors"),
        ((1,), {"threads": (1, 1), "group_size": (32, 33)}, ShaderFault, "limit: a threadgroup"),
        ((1,), {"threads": 2**32}, ShaderFault, "limit: a grid"),
        (31 * (1,), {}, ShaderFault, "limit: 32 buffers"),
        ((513 * [1],), {}, ShaderFault, "limit: a list of 4104 bytes"),
    ],
)
def test_a_bad_dispatch_names_the_kernel(library, arguments, options, error, message):
    with pytest.raises(error, match=f"^copy_bytes: .*{message}"):
        library.copy_bytes(torch.empty(1), *arguments, **options)


def test_an_unknown_kernel_lists_those_that_exist(library):
    with pytest.raises(AttributeError, match="copy_bytes, places, second"):
        library.copy  # noqa: B018
