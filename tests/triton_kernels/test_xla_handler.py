"""What the handler passes to the CUDA driver, which is a stub here."""

import ctypes
import re
import struct
import uuid
from ctypes import POINTER, c_int, c_uint32, c_uint64, c_void_p

import jax
import numpy as np
import pytest

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from lowbit.triton_kernels.runtime import cuda_driver, triton_private, xla_handler
from lowbit.triton_kernels.runtime.plan import H100, Plan

KERNEL, STREAM, ADDRESSES = 0x7000, 0x8000, (0x10000, 0x20000, 0x30000)
DEPENDENT_LAUNCH, CLUSTER_DIMENSION, CLUSTER_SCHEDULING = 6, 4, 5  # of CUlaunchAttributeID


@triton.jit
def every_kind(y, nothing, numbers, scale, source, PDL: tl.constexpr):
    made = tl.make_tensor_descriptor(y, [64, 32], [32, 1], [16, 32])
    made.store([numbers[0], numbers[1]], source.load([0, 0]) * (scale * numbers[2]).to(tl.bfloat16))


@pytest.fixture
def driver(monkeypatch):
    """Gives what the stub has been called with."""
    seen, words, halves = {}, POINTER(c_uint64), POINTER(c_uint32)

    @ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), c_void_p)
    def launch_kernel(config, kernel, parameters, _):
        *sizes, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        each = (struct.unpack("I4xI", ctypes.string_at(attributes + 72 * i, 12)) for i in range(count))
        values = [ctypes.string_at(parameters[i], 8) for i in range(11)]
        seen.update(sizes=sizes, stream=stream, attributes=dict(each), kernel=kernel, values=values)
        return 0

    @ctypes.CFUNCTYPE(c_int, words, c_int, c_int, c_void_p, words, words, halves, halves, c_int, c_int, c_int, c_int)
    def encode_tensor_map(out, kind, rank, address, shape, strides, box, *_):
        seen["map"], out[0] = (kind, address, shape[:rank], strides[: rank - 1], box[:rank]), 0xABC
        return 0

    monkeypatch.setattr(cuda_driver, "load_kernel", lambda *_: KERNEL)
    pointers = {stub: c_void_p.in_dll(xla_handler._library(), stub) for stub in ("launch_kernel", "encode_tensor_map")}
    for pointer, stub in zip(pointers.values(), (launch_kernel, encode_tensor_map)):
        monkeypatch.setattr(pointer, "value", ctypes.cast(stub, c_void_p).value)
    yield seen


def test_a_launch_reaches_the_driver_whole(driver):
    plan = Plan(H100)
    y, x = plan.empty((65, 32), "bfloat16"), plan.empty((48, 40), "bfloat16")
    source, rows = TensorDescriptor(x, [48, 32], [40, 1], [16, 32]), y.view((64, 32), offset=32)
    plan.launch(every_kind, (5, 2), rows, None, (-3, 1, 2**40), 0.5, source, cluster=2, extra_shared=65536)
    bound = triton_private.bind_launch(plan.steps[0], plan)
    launch = xla_handler._launch(bound, {0: 1, 1: 0, 2: 2})
    assert xla_handler._library().start(ctypes.byref(launch), (c_void_p * 3)(*ADDRESSES), c_void_p(STREAM)) == 0

    assert (driver["kernel"], driver["stream"], driver["sizes"][:6]) == (KERNEL, STREAM, [10, 2, 1, 128, 1, 1])
    assert driver["sizes"][6] > 65536
    assert driver["attributes"] == {DEPENDENT_LAUNCH: 1, CLUSTER_DIMENSION: 2, CLUSTER_SCHEDULING: 1}
    assert driver["map"] == (9, ADDRESSES[0], [32, 48], [80], [32, 16])
    kinds = "QiqfQiiqqQQ"  # the 1 is compiled in, and the last two are Triton's scratch memory
    values = [struct.unpack_from(kind, value)[0] for kind, value in zip(kinds, driver["values"])]
    assert values == [ADDRESSES[1] + 64, -3, 2**40, 0.5, 0xABC, 48, 32, 40, 1, ADDRESSES[2], 0]
    assert [size for _, size in bound.parameters] == [8, 4, 8, 4, 128, 4, 4, 8, 8, 8, 8]
    assert plan.buffers[2].nbytes == 20 * 128  # a descriptor for each CTA


@triton.jit
def total(y, x):
    tl.store(y, tl.sum(tl.load(x + tl.arange(0, 1024))))


def test_a_little_shared_memory_is_made_static_whichever_ptxas_came_first(monkeypatch):
    plan = Plan(H100)
    plan.launch(total, (1,), plan.empty([1], "float32"), plan.empty([1024], "float32"))
    compiled = triton_private.bind_launch(plan.steps[0], plan).compiled
    monkeypatch.setitem(compiled.asm, "ptx", re.sub(r"\.version \S+", ".version 99.0", compiled.asm["ptx"]))
    monkeypatch.setattr(compiled, "hash", uuid.uuid4().hex)  # so that nothing is found in the cache
    cubin, dynamic = triton_private.with_static_shared(compiled)
    assert compiled.metadata.shared > dynamic == 0 and cubin != compiled.kernel


def test_a_program_from_another_process_is_refused():
    xla_handler.interpreted_program([], {})
    call = jax.ffi.ffi_call(xla_handler.TARGET, jax.ShapeDtypeStruct((1,), np.float32))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="lowered in another process"):
        call(program=np.uint64(1)).block_until_ready()
