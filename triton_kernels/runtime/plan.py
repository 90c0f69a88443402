"""What a call has to allocate and launch, as data. A planner builds it from layouts alone, and an executor runs it."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from lowbit.triton_kernels.runtime.buffer import Buffer, contiguous_strides, element_type


class Card(NamedTuple):
    """What a planner may know about a GPU. `shared_memory` is the most that one CTA can have, in bytes."""

    capability: int
    sms: int
    shared_memory: int


A100 = Card(80, 108, 163 * 1024)
H100 = Card(90, 132, 227 * 1024)
RTX_3090 = Card(86, 82, 99 * 1024)
RTX_4090 = Card(89, 128, 99 * 1024)
B200 = Card(100, 148, 227 * 1024)
RTX_5090 = Card(120, 170, 99 * 1024)
CARDS = {f"sm_{card.capability}": card for card in (A100, RTX_3090, RTX_4090, H100, B200, RTX_5090)}


def supported_card(description: str, major: int, minor: int, sms: int, shared_memory: int) -> Card:
    if major < 8:
        raise ValueError(
            f"{description} (compute capability {major}.{minor}), but the Triton kernels need 8.0 or later."
        )
    return Card(10 * major + minor, sms, shared_memory)


class Launch(NamedTuple):
    """`grid` has three axes, and the first counts clusters."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    cluster: int = 1
    extra_shared: int = 0


class Copy(NamedTuple):
    """Broadcasts `source` and converts it to the target's dtype. None writes zeros."""

    target: Buffer
    source: Buffer | None


class Gemm(NamedTuple):
    """`y = x · wᵀ`, or `y += x · wᵀ`, by the vendor's library with float32 accumulation. Rows are contiguous.

    With `scales`, x and w are the bytes of E4M3 numbers, and each of their rows has a float32 scale.
    """

    y: Buffer
    x: Buffer
    w: Buffer
    accumulate: bool
    scales: tuple[Buffer, Buffer] | None = None


class Overrides(NamedTuple):
    """Changes which kernels are chosen, so that small tests reach all of them. See `overriding`.

    Attributes:
        kernel: The name of a module in `matmul/` or `flash/`, to use wherever it can run the call.
        weights: Choose as for a matrix of this many weights.
        like: A card before Hopper. Use no instruction that it lacks, and no more shared memory than it has.
        sms: Choose as for this many SMs.
        compile_for: Set by `compile_only`.
    """

    kernel: str | None = None
    weights: int | None = None
    like: Card | None = None
    sms: int | None = None
    compile_for: Card | None = None

    def card_for(self, gpu: Card) -> Card:
        like = self.like or gpu
        capability, shared_memory = min(gpu.capability, like.capability), min(gpu.shared_memory, like.shared_memory)
        return Card(capability, self.sms or gpu.sms, shared_memory)


OVERRIDES = ContextVar("overrides", default=Overrides())  # noqa: B039


@contextlib.contextmanager
def overriding(**fields: Any) -> Iterator[None]:
    """Sets these fields of `Overrides` for the calls made within."""
    token = OVERRIDES.set(OVERRIDES.get()._replace(**fields))
    try:
        yield
    finally:
        OVERRIDES.reset(token)


class Plan:
    """Allocations, and the steps that run on them in order.

    Attributes:
        gpu: The card to choose kernels for, with the overrides applied.
        target: The compute capability of the card that will run them.
        interpreted: Whether Triton's interpreter will run it, which has no Gluon.
        hopper: Whether kernels may use `ptx/hopper.py`.
        buffers: Every allocation: the call's inputs, then its results, then scratch and constants.
        constants: The values of the constants, by index in `buffers`.
    """

    def __init__(self, gpu: Card, interpreted: bool = False) -> None:
        self.target, self.interpreted, self.overrides = gpu.capability, interpreted, OVERRIDES.get()
        self.gpu = self.overrides.card_for(gpu)
        self.hopper = self.gpu.capability == 90
        self.buffers: list[Buffer] = []
        self.constants: dict[int, np.ndarray] = {}
        self.steps: list[Launch | Copy | Gemm] = []

    def input(self, shape: Sequence[int], strides: tuple[int, ...], dtype: Any, address: int) -> Buffer:
        self.buffers.append(Buffer(len(self.buffers), tuple(shape), strides, element_type(dtype), address % 16))
        return self.buffers[-1]

    def empty(self, shape: Sequence[int], dtype: Any) -> Buffer:
        """Contiguous, aligned and uninitialised memory that lasts for one call."""
        return self.input(shape, contiguous_strides(tuple(shape)), dtype, 0)

    def constant(self, values: np.ndarray) -> Buffer:
        """A read-only table. The executor uploads it once, and keeps it for the life of the process."""
        self.constants[len(self.buffers)] = values
        return self.empty(values.shape, values.dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Adds a launch of a Triton or Gluon kernel, unless the grid is empty.

        `arguments` are the run-time parameters: Buffers, numbers, None, tuples of those, and tensor descriptors.
        `constants` are the `tl.constexpr` parameters and Triton's options, such as `num_warps`. There are two more
        options: `extra_shared` adds bytes of shared memory for the kernel's own use, and `cluster` turns each index
        on the grid's first axis into a cluster of that many CTAs.

        A kernel with a constant named `PDL` gets it from here. Where it is true, the kernel may start before the
        previous one ends, and must call `wait_for_previous_kernel` before it touches memory that one may use.
        """
        if 0 in grid:
            return
        names = kernel.arg_names
        if "PDL" in names:
            constants["PDL"] = constants["launch_pdl"] = self.gpu.capability >= 90 and not self.interpreted
        if self.gpu.capability != self.target:  # Triton writes the older card's PTX, and assembles it for this one
            constants["arch"] = f"sm{self.gpu.capability}"
        cluster = 1 if "cluster" in names else constants.pop("cluster", 1)
        extra_shared = 0 if "extra_shared" in names else constants.pop("extra_shared", 0)
        self.steps.append(Launch(kernel, (*grid, 1, 1)[:3], arguments, constants, cluster, extra_shared))

    def copy(self, target: Buffer, source: Buffer | None) -> Buffer:
        """Adds a `Copy`, and gives its target."""
        self.steps.append(Copy(target, source))
        return target

    def contiguous(self, buffer: Buffer) -> Buffer:
        return buffer if buffer.is_contiguous else self.copy(self.empty(buffer.shape, buffer.dtype), buffer)

    def matrix(self, buffer: Buffer) -> Buffer:
        """An input with all leading axes merged. It is copied only when they have no common stride."""
        return buffer.as_matrix() or self.matrix(self.contiguous(buffer))

    @contextlib.contextmanager
    def output_matrix(self, buffer: Buffer) -> Iterator[Buffer]:
        """As `matrix`, for a result that the steps added within will fill."""
        dense = buffer if buffer.as_matrix() else self.empty(buffer.shape, buffer.dtype)
        yield self.matrix(dense)
        if dense is not buffer:
            self.copy(buffer, dense)
