import inspect

import pytest
import torch
import triton
import triton.language as tl

from lowbit.triton_kernels.launch import A100, compile_only, launch

CPU = torch.device("cpu")


@triton.jit
def square(source, target, shift, COUNT: tl.constexpr):
    x = tl.load(source + shift + tl.arange(0, COUNT)).to(tl.bfloat16)
    tl.store(target + tl.arange(0, COUNT), x * x)


def test_bfloat16_rounds_to_nearest_even_and_multiplies_as_torch_does():
    x, y = torch.randn(256, generator=torch.Generator().manual_seed(0)), torch.empty(256)
    launch(square, (1,), CPU, x, y, 0, COUNT=256)
    assert torch.equal(y, (x.bfloat16() * x.bfloat16()).float())


@triton.jit
def gram(source, target):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(target + at, tl.dot(tl.load(source + at), tl.trans(tl.load(source + at))))


def test_a_dot_rounds_once_whatever_the_order_of_its_terms():
    x, y = torch.ones(16, 16).half().fill_diagonal_(4096), torch.empty(16, 16)
    launch(gram, (1,), CPU, x, y)
    assert y.diagonal().tolist() == [2**24 + 16] * 16  # 2^24 + 15, of which a float32 sum would lose some ones


@pytest.mark.parametrize(("shift", "length", "access"), [(1, 16, "loads"), (-1, 16, "loads"), (0, 15, "stores")])
def test_an_access_outside_the_tensors_is_an_error(shift, length, access):
    buffer = torch.ones(64)
    with pytest.raises(IndexError, match=f"square {access} outside its tensors"):
        launch(square, (1,), CPU, buffer[8:24], buffer[32 : 32 + length], shift, COUNT=16)


def test_triton_is_left_as_it_was_even_after_an_error():
    def snapshot():
        return [dict(inspect.getmembers(module, callable)) for module in (tl, tl.core)] + [dict(vars(tl.tensor))]

    x, before = torch.ones(16), snapshot()
    with pytest.raises(IndexError):
        launch(square, (1,), CPU, x, x, 99, COUNT=16)
    for old, new in zip(before, snapshot()):
        assert all(new[name] == value for name, value in old.items())
    with triton.knobs.compilation.scope(), compile_only(A100) as compiled:
        triton.knobs.compilation.always_compile = True  # a hit in the disk cache would prove nothing
        launch(square, (1,), CPU, x, x, 0, COUNT=16)
    assert "sm_80" in compiled[0].asm["ptx"]


@triton.jit
def write_constant(out, cluster: tl.constexpr):
    tl.store(out + tl.program_id(0), cluster)


def test_a_kernel_may_name_a_constant_like_an_option_of_launch(device):
    out = torch.zeros(3, dtype=torch.int32, device=device)
    launch(write_constant, (1,), out.device, out, cluster=3)
    assert out.tolist() == [3, 0, 0]


@triton.jit
def mix_constants(out, STEP: tl.constexpr):
    i = tl.arange(0, 4)
    for row in range(2):
        tl.store(out + 4 * row + i, tl.minimum(row * STEP + i, 5), (tl.program_id(0) < 1) & (i < 3))


def test_a_loop_index_and_a_scalar_condition_combine_with_tensors(device):
    out = torch.zeros(8, dtype=torch.int32, device=device)
    launch(mix_constants, (2,), out.device, out, STEP=tl.constexpr(4))
    assert out.tolist() == [0, 1, 2, 0, 4, 5, 5, 0]
