"""Launches every kernel: from a cache of compiled kernels on a GPU, through the interpreter on the CPU."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from lowbit.triton_kernels.interpreter import LANGUAGE_LOCK, interpret

__all__ = ["launch"]

DEVICE_KINDS = ("cuda", "cpu")
OWN_OPTIONS: tuple[str, ...] = ("extra_shared", "cluster")
REGISTERS_PER_PROCESSOR = 65536


class Card(NamedTuple):
    """What a launcher may know about a GPU when it chooses tiles."""

    capability: int
    processors: int
    shared_memory: int


A100 = Card(80, 108, 163 * 1024)
H100 = Card(90, 132, 227 * 1024)


class Compiled(NamedTuple):
    """A kernel that is loaded on a GPU."""

    run: Any
    function: Any
    metadata: Any
    constants: tuple[Any, ...]

    def start(self, grid: tuple[int, ...], stream: int, values: Sequence[Any]) -> None:
        """`grid` has three axes, and `values` has addresses in place of tensors."""
        self.run(*grid, stream, self.function, self.metadata, None, None, None, *values, *self.constants)


class Startable(Protocol):
    def start(self, grid: tuple[int, ...], stream: int, values: Sequence[Any]) -> None: ...


class Launch(NamedTuple):
    kernel: Startable
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


_compiled: dict[tuple[Any, ...], Compiled] = {}
_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)
_dry_run: ContextVar[tuple[Card, list[Any]] | None] = ContextVar("dry_run", default=None)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the current stream of `device`. An empty grid does nothing.

    `arguments` are the run-time parameters: tensors, numbers, None, tensor descriptors, and tuples of the first three.
    `constants` are the `tl.constexpr` parameters, which come last in the kernel, and options such as `num_warps`.
    The option `extra_shared` adds bytes of shared memory for the kernel's own use. With `cluster`, each place on
    the first axis of the grid stands for that many programs, which Hopper runs together.

    A kernel with a constant named `PDL` gets it from here. Where it is true the kernel may start before the one ahead
    of it has finished, so it must call `wait_for_previous_kernel` before it touches what that one may.
    """
    if 0 in grid:
        return
    if device.type != "cuda":
        _launch_without_gpu(kernel, grid, arguments, constants)
        return
    index = device.index
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            launch(kernel, grid, device, *arguments, **constants)
        return

    key: list[Any] = [id(kernel), index, *constants.items()]
    values = _lower(arguments, key)
    compiled = _compiled.get(tuple(key))
    if compiled is None:
        compiled = _compiled[tuple(key)] = _compile(kernel, _gpu(index), arguments, constants)
    grid = (*grid, 1, 1)[:3]
    compiled.start(grid, torch._C._cuda_getCurrentRawStream(index), values)
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(compiled, grid, arguments))


def start(work: Startable, grid: tuple[int, ...], index: int, arguments: tuple[Any, ...]) -> None:
    """As `launch`, for work on a GPU that is not a Triton kernel."""
    with torch.cuda.device(index):
        work.start(grid, torch._C._cuda_getCurrentRawStream(index), _lower(arguments, []))
    if (launches := _recorded.get()) is not None:
        launches.append(Launch(work, grid, arguments))


@contextlib.contextmanager
def recording_launches() -> Iterator[list[Launch]]:
    """Yields the launches that are made on a GPU meanwhile."""
    launches: list[Launch] = []
    token = _recorded.set(launches)
    try:
        yield launches
    finally:
        _recorded.reset(token)


def card(device: torch.device) -> Card:
    """The GPU behind `device`. The interpreter stands in for an H100, so that it runs the same tiles."""
    if device.type == "cuda":
        return _gpu(device.index)
    dry_run = _dry_run.get()
    return H100 if dry_run is None else dry_run[0]


def is_hopper(device: torch.device) -> bool:
    """Whether a kernel may use `hopper.py`, which the interpreter cannot run."""
    return (device.type == "cuda" or _dry_run.get() is not None) and card(device).capability == 90


@contextlib.contextmanager
def compile_only(target: Card) -> Iterator[list[Any]]:
    """Within this, launches on CPU tensors compile for `target` and do not run. Yields the compiled kernels."""
    kernels: list[Any] = []
    token = _dry_run.set((target, kernels))
    try:
        yield kernels
    finally:
        _dry_run.reset(token)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def broadcast_strides(table: torch.Tensor) -> tuple[int, int]:
    """The strides of `table.expand(batch, seq)`, without making that view."""
    shape, strides = (1, 1, *table.shape), (0, 0, *table.stride())
    return strides[-2] if shape[-2] > 1 else 0, strides[-1] if shape[-1] > 1 else 0


def _lower(arguments: tuple[Any, ...], key: list[Any]) -> list[Any]:
    """Replace tensors with their addresses, and add to `key` all that Triton specialises a kernel on."""
    values = []
    for value in arguments:
        kind = type(value)
        if kind is int:
            key.append(1 if value == 1 else (value & 15 == 0, -(2**31) <= value < 2**31))
        elif value is None or kind is float or kind is bool:
            key.append(kind)
        elif isinstance(value, torch.Tensor):
            dtype, value = value.dtype, value.data_ptr()
            key.append((dtype, value & 15 == 0))
        elif isinstance(value, tuple):
            key.append((kind, len(value)))
            value = tuple(_lower(value, key))
        else:
            key.append((value.base.dtype, *value.block_shape))  # a TensorDescriptor
        values.append(value)
    return values


def _compile(kernel: Any, gpu: Card, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Compiled:
    constants, own = _for_triton(kernel, constants, gpu.capability >= 90)
    with LANGUAGE_LOCK:
        compiled = _with_own_options(kernel.run(*arguments, grid=None, warmup=True, **constants), **own)
    run = compiled.run  # this also loads the module, which sets `function`
    values = tuple(constants.get(parameter.name, parameter.default) for parameter in kernel.params[len(arguments) :])
    return Compiled(run, compiled.function, compiled.packed_metadata, values)


def _launch_without_gpu(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    dry_run = _dry_run.get()
    if dry_run is None:
        constants, own = _for_triton(kernel, constants, False)
        interpret(kernel, (grid[0] * own.get("cluster", 1), *grid[1:]), arguments, constants)
        return
    gpu, kernels = dry_run
    target = GPUTarget("cuda", gpu.capability, 32)
    backend = make_backend(target)
    constants, own = _for_triton(kernel, constants, gpu.capability >= 90)
    constants |= {"debug": False, "instrumentation_mode": ""}
    with LANGUAGE_LOCK:
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
        options, *specialisation = kernel._pack_args(backend, constants, *bound)
        source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *specialisation)
        compiled = triton.compile(source, target=target, options=options.__dict__)
    kernels.append(_with_own_options(compiled, **own))


def _with_own_options(compiled: Any, extra_shared: int = 0, cluster: int = 1) -> Any:
    """A copy that is launched with them. The extra shared memory starts on a multiple of 1024."""
    if not extra_shared and cluster == 1:
        return compiled
    changed, shared = copy.copy(compiled), compiled.metadata.shared
    changed.metadata = compiled.metadata._replace(shared=shared + -shared % 1024 + extra_shared, num_ctas=cluster)
    changed.packed_metadata = make_backend(changed.metadata.target).pack_metadata(changed.metadata)
    return changed


def _for_triton(kernel: Any, constants: dict[str, Any], pdl: bool) -> tuple[dict[str, Any], dict[str, int]]:
    """The constants as Triton takes them, and apart from them the options that it does not know."""
    known = constants | ({"PDL": pdl, "launch_pdl": pdl} if "PDL" in kernel.arg_names else {})
    own = {name: known.pop(name) for name in OWN_OPTIONS if name in known and name not in kernel.arg_names}
    return known, own


@functools.cache
def _gpu(index: int) -> Card:
    properties: Any = torch.cuda.get_device_properties(index)  # torch's stub lacks a field
    if properties.major < 8:
        raise ValueError(
            f"cuda:{index} is a {properties.name} (compute capability {properties.major}.{properties.minor}), "
            "but the Triton kernels need 8.0 or later."
        )
    capability = 10 * properties.major + properties.minor
    return Card(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
