"""Small helpers for any kernel. Those in PTX or libdevice have a twin in plain Triton for the interpreter."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, libdevice

from lowbit.triton_kernels.interpreter import twin_of

INF = tl.constexpr(math.inf)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


padded = triton.constexpr_function(next_power_of_2)  # the tile width for that many elements


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INF


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch (PDL), the code before this call may overlap the previous kernel."""
    if PDL:
        gdc_wait()


@triton.jit
def pass_launch_on(PDL: tl.constexpr) -> None:
    """`wait_for_previous_kernel` for a short kernel. The next one may start now, and its prefetches keep DRAM busy."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointer: tl.tensor, enabled: tl.tensor) -> None:
    """Asks L2 for a line. All writes go through L2, so this need not wait for any."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1];}", "=r,l,r",
        [pointer, enabled.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's approximation, for float32."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@twin_of(fast_tanh)  # equal within the instruction's error, not bit for bit
@triton.jit
def _fast_tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the formula cancels, and tanh(x) rounds to x.
    return tl.where(tl.abs(x) < 1e-4, x, (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@twin_of(tanh)
@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return _fast_tanh(x)


@triton.jit
def rescale_if_needed(x: tl.tensor, rescale: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`x * rescale` in float32, for `rescale` ≤ 1. A warp skips all COUNT products when its factors are all 1."""
    CODE: tl.constexpr = _rescale_code(COUNT)
    return tl.inline_asm_elementwise(CODE[0], CODE[1], [x, rescale], tl.float32, is_pure=True, pack=COUNT)


@twin_of(rescale_if_needed)
@triton.jit
def _rescale_if_needed(x: tl.tensor, rescale: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return x * rescale


@triton.constexpr_function
def _rescale_code(count: int) -> tuple[str, str]:
    # A min tree over the factors, in which ptxas removes duplicates. Node `i` has the children `2i` and `2i + 1`.
    node = [f"least{i}" for i in range(count)] + [f"${2 * count + i}" for i in range(count)]
    tree = "".join(f"min.NaN.f32 {node[i]}, {node[2 * i]}, {node[2 * i + 1]};" for i in range(count - 1, 0, -1))
    products = "".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    code = (
        f"{{.reg .pred p; .reg .f32 least<{count}>; {tree} setp.eq.f32 p, least1, 1.0; vote.sync.all.pred p, p, -1;"
        f"@p bra.uni DONE; {products} DONE:}}"
    )
    return code, ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)
