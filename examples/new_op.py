"""Adds `square`: its definition, a reference, a Triton and a Metal kernel, and its cases and bound in the suite.

python examples/new_op.py
lowbit conform --plugin examples/new_op.py --op square
lowbit bench --plugin examples/new_op.py --op square
"""

import functools
import importlib.util

import jax.numpy as jnp
import numpy as np
import torch

import lowbit
from lowbit import Array, Spec
from lowbit.arrays import FLOATS
from lowbit.conformance import Expected, register_cases
from lowbit.conformance.roundings import FLOAT32_ROUNDING, SMALLEST_NORMAL
from lowbit.metal_kernels import emulator
from lowbit.ops.checks import check_array


@lowbit.op
def square(x: Array) -> Spec:
    """`x²`, computed in float32 and rounded once to the dtype of `x`."""
    check_array("square", "x", x, FLOATS)
    return Spec(x.shape, x.dtype)


@square.implement("ref")
def reference(x):
    return jnp.square(x.astype(jnp.float32)).astype(x.dtype)


if importlib.util.find_spec("triton"):  # a Mac has none
    import triton
    import triton.language as tl

    @triton.jit
    def square_kernel(x, y, size, BLOCK: tl.constexpr):
        i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + i, i < size).to(tl.float32)
        tl.store(y + i, value * value, i < size)

    @square.implement("triton")
    def plan_square(plan, y, x):
        plan.launch(square_kernel, (triton.cdiv(y.size, 1024),), plan.contiguous(x), y, y.size, BLOCK=1024)


SHADER = """
#include <metal_stdlib>
using namespace metal;

kernel void square(device const T* x, device T* y, uint i [[thread_position_in_grid]]) {
  y[i] = T(float(x[i]) * float(x[i]));
}
"""


@functools.cache
def library(device, dtype):
    name = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}[dtype]
    return (torch.mps if device == "mps" else emulator).compile_shader(f"#define T {name}\n{SHADER}")


@square.implement("metal")
def launch_square(y, x):
    if y.numel():
        library(x.device.type, x.dtype).square(x.contiguous(), y, threads=y.numel())


def cases(draw):
    shape = draw.in_turn((1,), (3, 65), (2, 1025), (0, 4))  # a few shapes, since JAX compiles for each
    return {"x": draw.floats(shape, scale=draw.in_turn(1, 1e-15, 1e15), non_finite=draw.chance(0.5))}


def expect(x):
    value = x.astype(np.float64) ** 2
    bound = FLOAT32_ROUNDING * value + SMALLEST_NORMAL  # one product, which may be flushed to zero
    return [(Expected(value, x.dtype, bound),)]


def plain(given):
    return {"x": given.normal(given.rows, given.shape[1])}


register_cases(square, cases, expect, count=12, axes={"x": "rows columns"}, plain=plain, tiled={"x": 0})

if __name__ == "__main__":
    from lowbit import metal_kernels, ref
    from lowbit.conformance import conform

    print(ref.square(np.float32([1, -2, 3])))
    print(conform(metal_kernels, "square").summary())
