import ctypes

import pytest
import torch

from lowbit import triton_kernels as tk
from lowbit.arrays import to_torch
from lowbit.conformance.case import arrays_in, draw_case, map_arrays
from lowbit.conformance.ops import OPS
from lowbit.triton_kernels import launch, repeat
from lowbit.triton_kernels.repeat import repeatable


@pytest.fixture
def copy(monkeypatch):
    """Passes the CPU off as a GPU with one kernel, which copies bytes between raw addresses."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(repeat, "_empty_strided_cuda", torch._C._dynamo.guards._empty_strided_cpu)
    scratch = {}

    def allocate(size, _):
        buffer = torch.empty(size, dtype=torch.uint8)
        scratch[buffer.data_ptr()] = buffer
        return buffer.data_ptr()

    monkeypatch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", allocate, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", scratch.pop, raising=False)
    kernel = launch.Compiled(lambda *values: ctypes.memmove(values[-2], *values[-1]), None, None, ())

    def start(target, source):
        arguments = (target, (source, source.nbytes))
        kernel.start((1,), None, launch._lower(arguments, []))
        if (launches := launch._recorded.get()) is not None:
            launches.append(launch.Launch(kernel, (1,), arguments))
        return target

    yield start
    assert not scratch


def runs_in_five_calls(op, right, arguments=lambda: (torch.randn(8), torch.randn(8))):
    runs = []
    counted = repeatable(lambda *given: runs.append(None) or op(*given))
    calls = [arguments() for _ in range(5)]
    for given, result in [(given, counted(*given)) for given in calls]:
        torch.testing.assert_close(result, right(*given), rtol=0, atol=0)
    return len(runs)


def test_a_call_that_only_allocates_and_launches_is_repeated_on_new_inputs(copy):
    def swap(a, b):
        first, second = copy(a.new_empty(8), a), copy(a.new_empty(8), b)
        return copy(a.new_empty(8), second), copy(a.new_empty(8), first)

    assert runs_in_five_calls(swap, lambda a, b: (b, a)) == 2


def test_a_call_in_which_torch_works_is_not_repeated(copy):
    assert runs_in_five_calls(lambda a, b: copy(a.new_empty(8), a).add_(b), torch.add) == 5


def test_a_call_that_reads_part_of_an_input_is_not_repeated(copy):
    assert runs_in_five_calls(lambda a, b: copy(a.new_empty(4), a[4:]), lambda a, b: a[4:]) == 5


def test_inputs_that_were_one_tensor_at_first_are_not_confused_later(copy):
    same = torch.randn(8)
    pairs = iter([(same, same)] * 2 + [(torch.randn(8), torch.randn(8)) for _ in range(3)])
    assert runs_in_five_calls(lambda a, b: copy(a.new_empty(8), a), lambda a, b: a, pairs.__next__) == 5


def test_another_shape_dtype_or_option_is_another_signature(copy):
    clone = repeatable(lambda a, count: copy(a.new_empty(count), a[:count]))
    for a, count in [(torch.randn(8), 8), (torch.randn(8).half(), 8), (torch.randn(8), 4), (torch.randn(9), 8)]:
        for _ in range(3):
            assert torch.equal(clone(a, count), a[:count])


@pytest.mark.gpu
@pytest.mark.parametrize("op", [name for name in OPS if name not in ("quantize", "merge_attention")])
def test_repeated_calls_give_the_bits_of_the_first(op):
    for format in ("q5_k", "nf4") if OPS[op].formats else ("",):
        for index in range(6):
            case = draw_case(OPS[op], format, 0, index)
            calls = [map_arrays(lambda array: to_torch(array).cuda(), case.arguments) for _ in range(4)]
            results = []
            for arguments in calls:
                results.append([array.flatten().view(torch.uint8) for array in arrays_in(getattr(tk, op)(**arguments))])
                map_arrays(lambda array: array.fill_(1), arguments)  # a stale address would now show
            assert all(torch.equal(*pair) for result in results[1:] for pair in zip(results[0], result))
