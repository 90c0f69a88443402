"""Tensors shaped `[threads, rows, n]`, in which each thread holds its own rows and elements in registers.

Triton has no way to state a layout, but it puts lanes on the first axis unless a load is contiguous along another. So
the loads here are never wider than one instruction, and longer runs are joined afterwards, which moves no data.
"""

import triton
import triton.language as tl


@triton.jit
def concatenate(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).permute(0, 1, 3, 2).reshape(first.shape[0], first.shape[1], 2 * first.shape[2])


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).reshape(even.shape[0], even.shape[1], 2 * even.shape[2])


@triton.jit
def interleave4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return interleave(interleave(a, c), interleave(b, d))


@triton.jit
def split4(four: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(four.reshape(four.shape[0], four.shape[1], 1, 2, 2))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def load_run(
    pointer: tl.tensor, COUNT: tl.constexpr, VECTOR: tl.constexpr, mask: tl.tensor = None, ONCE: tl.constexpr = False
) -> tl.tensor:
    """COUNT consecutive elements from each pointer, VECTOR to an instruction. Masked runs are zeros.

    With ONCE, the data is the first to leave the cache.
    """
    EVICT: tl.constexpr = "evict_first" if ONCE else ""
    if COUNT > VECTOR:
        first = load_run(pointer, COUNT // 2, VECTOR, mask, ONCE)
        return concatenate(first, load_run(pointer + COUNT // 2, COUNT // 2, VECTOR, mask, ONCE))
    elif mask is None:
        return tl.load(pointer + tl.arange(0, COUNT)[None, None, :], eviction_policy=EVICT)
    else:
        return tl.load(pointer + tl.arange(0, COUNT)[None, None, :], mask, 0, eviction_policy=EVICT)
