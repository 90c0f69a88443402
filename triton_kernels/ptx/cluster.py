"""The split-K reduction over a cluster's distributed shared memory. The conventions are those of `hopper.py`."""

import triton
import triton.language as tl

from lowbit.triton_kernels.ptx.hopper import sync_warp

MAX_SUMS = 8


@triton.jit
def add_over_cluster(
    acc: tl.tuple, address: tl.tensor, splits: tl.tensor, enabled: tl.tensor, SLICES: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Sums `acc` over `splits` CTAs and the SLICES k slices of each, in a fixed order. `leave_cluster` must follow.

    The `enabled` threads, which are in slice 0, receive the sum. Each group of four registers passes through 16 bytes
    of its warp's shared memory, 512 bytes apart from `address` on. The slices' addresses are STRIDE apart.
    """
    sync_warp()  # every lane has finished reading this memory
    for FIRST in tl.static_range(0, len(acc), 4):
        tl.inline_asm_elementwise(
            f"st.shared.v4.f32 [$5 + {128 * FIRST}], {{$1, $2, $3, $4}};",
            "=r,f,f,f,f,r", acc[FIRST : FIRST + 4] + (address,), tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    # The default barrier would also fence global memory, which is slow.
    tl.inline_asm_elementwise(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
        "=r", [], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    sums: tl.tuple = ()
    for FIRST in tl.static_range(0, len(acc), 4):
        sums += tl.inline_asm_elementwise(
            _adding_code(128 * FIRST, SLICES, STRIDE), "=&f,=&f,=&f,=&f,r,r", [address, tl.where(enabled, splits, 0)],
            (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=False, pack=1,
        )  # fmt: skip
    return sums


@triton.jit
def leave_cluster() -> None:
    """A CTA's shared memory is freed when it exits, so it waits until the other CTAs have read it."""
    tl.inline_asm_elementwise("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "=r", [], tl.int32, False, 1)


@triton.constexpr_function
def _adding_code(offset: int, slices: int, stride: int) -> str:
    code = "".join(f"mov.f32 v{i}, 0.0;" for i in range(4 * MAX_SUMS))
    for i in range(MAX_SUMS):
        split, k_slice = divmod(i, slices)
        four = ", ".join(f"v{4 * i + j}" for j in range(4))
        code += f"setp.gt.s32 p, $5, {split}; mapa.shared::cluster.u32 there, $4, {split};"
        code += f"@p ld.shared::cluster.v4.f32 {{{four}}}, [there + {offset + k_slice * stride}];"
    code += "".join(f"mov.f32 ${i}, v{i};" for i in range(4))
    code += "".join(f"add.f32 ${i % 4}, ${i % 4}, v{i};" for i in range(4, 4 * MAX_SUMS))
    return f"{{.reg .pred p; .reg .b32 there; .reg .f32 v<{4 * MAX_SUMS}>; {code}}}"
