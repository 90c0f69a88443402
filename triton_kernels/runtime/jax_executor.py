"""Turns a plan into XLA operations: a custom call for each run of launches, and a dot for each `Gemm`.

XLA allocates the results and the scratch memory. A buffer that an earlier operation has filled is passed on aliased.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lowbit.arrays import cdiv
from lowbit.triton_kernels.runtime import cuda_driver, triton_private, xla_handler
from lowbit.triton_kernels.runtime.buffer import Buffer, map_pointers
from lowbit.triton_kernels.runtime.copy_kernel import copy_as_launch
from lowbit.triton_kernels.runtime.plan import H100, Copy, Gemm, Launch, Plan


class JaxPlan(Plan):
    """A plan over traced arrays, for JAX's platform "cuda" or "cpu"."""

    def __init__(self, platform: str) -> None:
        super().__init__(H100 if platform == "cpu" else cuda_driver.card(), interpreted=platform == "cpu")
        self._values: dict[int, Array] = {}
        self._read_only: set[int] = set()

    def add_input(self, array: Array, dtype: Any, is_written: bool) -> Buffer:
        """`dtype` is what kernels read it as."""
        buffer = self.empty(array.shape, dtype)
        self._values[buffer.index] = array
        if not is_written:
            self._read_only.add(buffer.index)
        return buffer

    def run(self) -> Callable[[Buffer], Array]:
        """Gives a function from an allocation to its final value."""
        self._values |= {index: jnp.asarray(values) for index, values in self.constants.items()}
        self._read_only |= self.constants.keys()
        steps = [step for step in self.steps if not isinstance(step, Copy) or step.target.size]
        for is_gemm, group in itertools.groupby(steps, lambda step: isinstance(step, Gemm)):
            if is_gemm:
                for step in group:
                    self._multiply(*step)
            else:
                self._start([copy_as_launch(step) if isinstance(step, Copy) else step for step in group])  # type: ignore[misc]
        return self._value

    def _value(self, buffer: Buffer) -> Array:
        whole = self.buffers[buffer.index]
        return self._values[whole.index] if whole.index in self._values else jnp.zeros(whole.shape, str(whole.dtype))

    def _start(self, launches: Sequence[Launch]) -> None:
        first_scratch, used = len(self.buffers), set[int]()
        for launch in launches:
            map_pointers(lambda buffer: used.add(buffer.index) or buffer, launch.arguments)  # type: ignore[func-returns-value]
        bound = [] if self.interpreted else [triton_private.bind_launch(launch, self) for launch in launches]
        used.update(range(first_scratch, len(self.buffers)))  # what kernels ask of Triton's allocator

        operands, results = sorted(used & self._values.keys()), sorted(used - self._read_only)
        slots = {index: slot for slot, index in enumerate([*operands, *results])}
        if self.interpreted:
            program = xla_handler.interpreted_program(launches, slots)
        else:
            program = xla_handler.compiled_program(bound, slots)
        call = jax.ffi.ffi_call(
            xla_handler.TARGET,
            [self._type_of(index) for index in results],
            input_output_aliases=_aliases(operands, results),
        )
        self._values |= zip(results, call(*(self._values[index] for index in operands), program=np.uint64(program)))

    def _type_of(self, index: int) -> jax.ShapeDtypeStruct:
        like: Any = self._values.get(index, self.buffers[index])
        return jax.ShapeDtypeStruct(like.shape, np.dtype(str(like.dtype)))

    def _multiply(self, y: Buffer, x: Buffer, w: Buffer, accumulate: bool, scales: Sequence[Buffer] | None) -> None:
        left, right = (
            self._read(matrix).view(jnp.float8_e4m3fn) if scales else self._read(matrix) for matrix in (x, w)
        )
        # A float32 result would cost a pass to round it, and XLA's matmul accumulates in float32 anyway. But a product
        # with a vector becomes a multiplication and a sum, and each term is then rounded to the result's dtype.
        is_wide = accumulate or scales or 1 in (*x.shape, *w.shape)
        product = lax.dot_general(
            left, right, (([1], [1]), ([], [])), precision="highest",
            preferred_element_type=jnp.float32 if is_wide else str(y.dtype),
        )  # fmt: skip
        if scales:  # the smaller first, since the product with the larger alone could overflow
            by_row, by_column = self._value(scales[0])[:, None], self._value(scales[1])
            product = product * jnp.minimum(by_row, by_column) * jnp.maximum(by_row, by_column)
        product = (product + self._read(y) if accumulate else product).astype(str(y.dtype))
        whole, (rows, corner) = self.buffers[y.index], self._as_rows(y)
        self._values[y.index] = (
            lax.dynamic_update_slice(rows, product, corner).ravel()[: whole.size].reshape(whole.shape)
        )

    def _read(self, matrix: Buffer) -> Array:
        rows, (row, column) = self._as_rows(matrix)
        return rows[row : row + matrix.shape[0], column : column + matrix.shape[1]]

    def _as_rows(self, matrix: Buffer) -> tuple[Array, tuple[int, int]]:
        """The whole allocation in rows as far apart as the matrix's, and where the matrix starts in those."""
        flat, pitch = self._value(matrix).ravel(), matrix.strides[0]
        rows = jnp.pad(flat, (0, -flat.size % pitch)).reshape(cdiv(flat.size, pitch), pitch)
        return rows, divmod(matrix.offset, pitch)


def _aliases(operands: Sequence[int], results: Collection[int]) -> dict[int, int]:
    return {operands.index(index): slot for slot, index in enumerate(results) if index in operands}
