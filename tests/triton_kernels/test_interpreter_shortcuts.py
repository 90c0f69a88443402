import pytest
import torch
import triton
import triton.language as tl

from lowbit.triton_kernels.interpreter import shortcuts
from lowbit.triton_kernels.launch import launch

CPU = torch.device("cpu")
PROGRAMS, MAX_RESULTS = 3, 24


@triton.jit
def every_rule(left, right, out, INTEGERS: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    a, b = tl.load(left + i), tl.load(right + (i + 5) + -5, i % 4 < 3, 3)
    square = tl.join(a, a + a).reshape(4, 8).permute(1, 0)
    results = [a + b, 2 + a, a - b, a * b, 0.1 * a, a * -0.0, a * 0.0, a < b, a >= b, a == b, a < 7]
    results += [tl.minimum(a, b), tl.maximum(a, 1), tl.where(i % 3 == 0, a, b), a.to(tl.float16), a.to(tl.int1)]
    results += [tl.sum(square[:, :, None] * tl.full((1, 4, 2), 2, a.dtype), 1).reshape(16)]
    if INTEGERS:
        results += [a // 3, a % 3, a & b | 5, a ^ b, a << (b & 3), a >> (b & 3)]
        results += [tl.load(left.to(tl.pointer_type(tl.int32)) + i // 4, i < 0, 0x08080809)]
    for index in tl.static_range(len(results)):
        tl.store(out + index * 16 * tl.num_programs(0) + i, results[index].to(tl.float64))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.int32, torch.int32),
        (torch.int8, torch.int64),
        (torch.int32, torch.uint32),
        (torch.uint8, torch.int8),
        (torch.int64, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_the_shortcuts_give_the_bits_of_tritons_own_path(monkeypatch, dtypes):
    """The first program goes through Triton, and the others take the shortcuts."""
    values = 50 * torch.randn(2, 16 * PROGRAMS, generator=torch.Generator().manual_seed(0))
    left, right = ((row if dtype.is_floating_point else row.long()).to(dtype) for row, dtype in zip(values, dtypes))

    def run():
        out = torch.zeros(MAX_RESULTS, 16 * PROGRAMS, dtype=torch.float64)
        launch(every_rule, (PROGRAMS,), CPU, left, right, out, INTEGERS=not dtypes[1].is_floating_point)
        return out.view(torch.int64)

    quick = run()
    monkeypatch.setattr(shortcuts, "install", lambda scope: None)
    assert quick.any()
    assert torch.equal(quick, run())


@triton.jit
def copy_in_turn(source, target):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(target + i, tl.load(source + i))


def test_a_shortcut_checks_its_bounds_too():
    with pytest.raises(IndexError, match="copy_in_turn loads outside its tensors"):
        launch(copy_in_turn, (3,), CPU, torch.ones(16)[:11], torch.ones(12))
