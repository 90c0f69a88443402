"""Runs a plan on torch tensors: compiled on a GPU, and interpreted on the CPU."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from lowbit.frameworks.torch_checks import torch_dtype
from lowbit.triton_kernels.interpreter.run import interpret
from lowbit.triton_kernels.runtime import cublas, triton_private
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.launch_probe import add_probe
from lowbit.triton_kernels.runtime.plan import H100, OVERRIDES, Card, Copy, Gemm, Launch, Plan, supported_card

SCRATCH_ALIGNMENT = 256

# Takes the allocations' addresses, the stream, and the allocations as tensors if the plan needs those.
Step = Callable[[list[int], int, list[Tensor]], Any]
Bind = Callable[[list[int]], Any]

COMPILED: ContextVar[list[Any]] = ContextVar("compiled")  # where `compile_only` collects kernels
_SCALARS = frozenset({int, float, bool, type(None)})
_probed: set[torch.device] = set()
_torch_dtype = functools.cache(torch_dtype)


def card(device: torch.device) -> Card:
    """The GPU behind `device`. The interpreter stands in for an H100, so that it runs the same kernels and tiles."""
    return _gpu(device.index) if device.type == "cuda" else OVERRIDES.get().compile_for or H100


class TorchPlan(Plan):
    """A plan that has been given tensors as its inputs, and can then be run on any with the same layouts."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._cuda = device, device.index if device.type == "cuda" else None
        super().__init__(card(device), self._cuda is None and OVERRIDES.get().compile_for is None)
        self.result_count = 0
        self._steps: list[Step] | None = None

    def add_input(self, tensor: Tensor, tensors: list[Tensor]) -> Buffer:
        """Also appends it to `tensors`, for the first run."""
        tensors.append(tensor)
        return self.input(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr())

    def add_result(self, spec: Any) -> Buffer:
        self.result_count += 1
        return self.empty(spec.shape, spec.dtype)

    def run(self, tensors: list[Tensor], addresses: list[int]) -> list[Tensor]:
        """Gives the results. It extends both lists, which start as the inputs and their addresses."""
        stream = 0
        if self._cuda is not None:
            if self._cuda != torch._C._cuda_getDevice():
                with torch.cuda.device(self._cuda):
                    return self.run(tensors, addresses)
            stream = torch._C._cuda_getCurrentRawStream(self._cuda)
        steps = self._prepare(len(tensors)) if self._steps is None else self._steps

        first = len(tensors)
        if self._needs_tensors or torch._C._is_torch_function_mode_enabled():  # a mode may want to see allocations
            for buffer in self.buffers[first:]:
                tensors.append(self._tables[buffer.index] if buffer.index in self._tables else self._tensor_for(buffer))
                addresses.append(tensors[-1].data_ptr())
            results = tensors[first : first + self.result_count]
        else:
            results = []
            for layout in self._result_layouts:
                results.append(result := self._allocate(*layout))
                addresses.append(result.data_ptr())
            if self._scratch_offsets:
                scratch = self._allocate(self._scratch_shape, (1,), torch.uint8)
                addresses += map(scratch.data_ptr().__add__, self._scratch_offsets)
                for index, table in self._tables.items():
                    addresses[index] = table.data_ptr()
        for step in steps:
            step(addresses, stream, tensors)
        return results

    def _prepare(self, inputs: int) -> list[Step]:
        end, on_cpu = inputs + self.result_count, self._cuda is None
        # These skip the dispatcher, as Inductor's code does.
        self._allocate = guards._empty_strided_cpu if on_cpu else guards._empty_strided_cuda  # type: ignore[attr-defined]
        self._result_layouts = [(b.shape, b.strides, _torch_dtype(b.dtype)) for b in self.buffers[inputs:end]]
        sizes = [buffer.nbytes + -buffer.nbytes % SCRATCH_ALIGNMENT for buffer in self.buffers[end:]]
        *self._scratch_offsets, total = itertools.accumulate(sizes, initial=0)
        self._scratch_shape = (total,)
        self._tables = {
            index: _upload(values.tobytes(), self.buffers[index].dtype, self.device)
            for index, values in self.constants.items()
        }
        self._needs_tensors = any(
            type(step) is Copy or (type(step) is Gemm and (on_cpu or step.scales)) for step in self.steps
        )
        self._steps = [self._prepare_step(step) for step in self.steps]
        return self._steps

    def _prepare_step(self, step: Launch | Copy | Gemm) -> Step:
        if self._cuda is None and not self.interpreted:  # under `compile_only`
            kernels = [triton_private.compile_launch(step, self.target)[0]] if isinstance(step, Launch) else []
            return lambda *_: COMPILED.get().extend(kernels)
        if isinstance(step, Launch):
            return (lambda addresses, *_: interpret(step, addresses)) if self.interpreted else self._load(step)
        if isinstance(step, Gemm) and not self.interpreted:
            return (lambda _, __, tensors: _scaled_gemm(step, tensors)) if step.scales else cublas.starter(step)
        return lambda _, __, tensors: _copy(step, tensors) if isinstance(step, Copy) else _gemm_on_cpu(step, tensors)

    def _load(self, launch: Launch) -> Step:
        if (launch.extra_shared or launch.cluster > 1) and not triton_private.DIRECT_LAUNCH:
            _check_launch_options(self.device)
        compiled, values = triton_private.compile_launch(launch, self.target, self._cuda)
        return triton_private.starter(compiled, launch.grid, _binder(values, len(self.buffers)))

    def _tensor_for(self, buffer: Buffer) -> Tensor:
        return torch.empty(buffer.shape, dtype=_torch_dtype(buffer.dtype), device=self.device)


def _binder(values: tuple[Any, ...], allocations: int) -> Bind:
    """A function of the allocations' addresses that gives `values` with an address in place of each Buffer.

    It runs on every call, so it has `itemgetter` build each tuple from one list of slots: the addresses, then the rest.
    """
    rest: list[Any] = []
    builders: list[tuple[int, Bind]] = []
    build_all = _tuple_builder(values, allocations, rest, builders)

    def bind(addresses: list[int]) -> tuple[Any, ...]:
        slots = addresses + rest
        for slot, build in builders:
            slots[slot] = build(slots)
        return build_all(slots)

    return bind


def _tuple_builder(
    values: tuple[Any, ...], allocations: int, rest: list[Any], builders: list[tuple[int, Bind]]
) -> Bind:
    """Gives the values slots in `rest`, and adds to `builders` those that depend on an address."""
    first = allocations + len(rest)
    slots = list(range(first, first + len(values)))
    rest += values
    for i, value in enumerate(values):
        kind = type(value)
        if kind in _SCALARS:
            continue
        if kind is Buffer and not value.offset:
            slots[i] = value.index
        elif kind is Buffer:
            builders.append((first + i, functools.partial(_address, value)))
        elif isinstance(value, tuple):
            if not _SCALARS.issuperset(map(type, value)):
                builders.append((first + i, _tuple_builder(value, allocations, rest, builders)))
        elif hasattr(kind, "from_tensor"):
            builders.append((first + i, functools.partial(_bind_descriptor, value)))
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda filled: tuple(map(filled.__getitem__, slots))


def _address(buffer: Buffer, addresses: list[int]) -> int:
    return buffer.at(addresses).data_ptr()


def _bind_descriptor(descriptor: Any, addresses: list[int]) -> Any:
    # Triton encodes it through the driver API, which fails in a thread that has not yet bound a CUDA context.
    torch.cuda.set_device(torch.cuda.current_device())
    return replace(descriptor, base=descriptor.base.at(addresses))


def _view(buffer: Buffer, tensors: Sequence[Tensor]) -> Tensor:
    tensor = tensors[buffer.index]
    return tensor.as_strided(buffer.shape, buffer.strides, tensor.storage_offset() + buffer.offset)


def _copy(step: Copy, tensors: Sequence[Tensor]) -> Tensor:
    target = _view(step.target, tensors)
    return target.zero_() if step.source is None else target.copy_(_view(step.source, tensors))


def _scaled_gemm(step: Gemm, tensors: Sequence[Tensor]) -> Tensor:
    y, x, w, x_scales, w_scales = (_view(buffer, tensors) for buffer in (*step[:3], *(step.scales or ())))
    x, w = x.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn)
    return torch._scaled_mm(x, w.T, x_scales[:, None], w_scales[None], out_dtype=y.dtype, out=y)


def _gemm_on_cpu(step: Gemm, tensors: Sequence[Tensor]) -> Tensor:
    """In float64, since no flag makes the CPU's matmul accumulate in float32 or keep float32 inputs whole."""
    y, x, w = (_view(matrix, tensors) for matrix in step[:3])
    if step.scales:
        x_scales, w_scales = (_view(scales, tensors)[:, None] for scales in step.scales)
        x, w = x.view(torch.float8_e4m3fn).double() * x_scales, w.view(torch.float8_e4m3fn).double() * w_scales
    product = x.double() @ w.double().T
    return y.copy_(product + y if step.accumulate else product)


@functools.cache
def _upload(data: bytes, dtype: str, device: torch.device) -> Tensor:
    """From another thread, since torch.compile may be sending this one's allocations to a CUDA graph's pool."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(
            lambda: torch.frombuffer(bytearray(data), dtype=torch_dtype(dtype)).to(device, copy=True)
        ).result()


def _check_launch_options(device: torch.device) -> None:
    if device in _probed:
        return
    plan, report = TorchPlan(device), torch.zeros(3, dtype=torch.int32, device=device)
    expected = add_probe(plan, plan.add_input(report, []))
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    compiled, values = triton_private.compile_launch(launch, plan.target, device.index)
    stream = torch.cuda.current_stream(device).cuda_stream
    triton_private.starter(compiled, launch.grid, lambda address: (address, *values[1:]))(report.data_ptr(), stream)
    if report.tolist() != expected:
        raise RuntimeError(
            f"Triton {triton_private.VERSION} does not launch clusters or extra shared memory as lowbit asks: the "
            f"CTAs, cluster size and shared bytes were {report.tolist()}, not {expected}. Install Triton 3.6."
        )
    _probed.add(device)


@functools.cache
def _gpu(index: int) -> Card:
    properties: Any = torch.cuda.get_device_properties(index)  # torch's stub lacks a field
    sizes = properties.multi_processor_count, properties.shared_memory_per_block_optin
    return supported_card(f"cuda:{index} is a {properties.name}", properties.major, properties.minor, *sizes)
