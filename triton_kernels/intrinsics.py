"""PTX instructions that Triton does not offer, each with a twin in plain Triton for the interpreter."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from lowbit.triton_kernels.interpreter import twin_of


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """With programmatic dependent launch, a kernel's start overlaps the end of the one before it, up to this call."""
    if PDL:
        gdc_wait()


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's approximation, for float32."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@twin_of(fast_tanh)  # equal within the instruction's error, not bit for bit
@triton.jit
def _fast_tanh(x: tl.tensor) -> tl.tensor:
    return (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32)
