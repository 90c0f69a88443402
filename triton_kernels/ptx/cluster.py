"""Adds the sums of a cluster's programs through each other's shared memory, as PTX in the manner of `hopper.py`."""

import triton
import triton.language as tl

from lowbit.triton_kernels.ptx.hopper import sync_warp

MAX_SUMS = 8


@triton.jit
def add_over_cluster(
    total: tl.tuple, address: tl.tensor, parts: tl.tensor, wanted: tl.tensor, TEAMS: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Adds `total` over `parts` programs and their TEAMS teams of warps, in a fixed order. `leave_cluster` must follow.

    The sum goes to the `wanted` threads, which are in a first team. Every four registers pass through 16 bytes of their
    warp's own shared memory, 512 apart from `address` on. The teams' addresses are STRIDE apart.
    """
    sync_warp()  # every lane has read what was there
    for FIRST in tl.static_range(0, len(total), 4):
        tl.inline_asm_elementwise(
            f"st.shared.v4.f32 [$5 + {128 * FIRST}], {{$1, $2, $3, $4}};",
            "=r,f,f,f,f,r", total[FIRST : FIRST + 4] + (address,), tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    # Left to itself, the barrier would also wait for all of global memory.
    tl.inline_asm_elementwise(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;",
        "=r", [], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    sums: tl.tuple = ()
    for FIRST in tl.static_range(0, len(total), 4):
        sums += tl.inline_asm_elementwise(
            _adding_code(128 * FIRST, TEAMS, STRIDE), "=&f,=&f,=&f,=&f,r,r", [address, tl.where(wanted, parts, 0)],
            (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=False, pack=1,
        )  # fmt: skip
    return sums


@triton.jit
def leave_cluster() -> None:
    """A program's shared memory ends with it, so it stays until the others have read theirs."""
    tl.inline_asm_elementwise("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "=r", [], tl.int32, False, 1)


@triton.constexpr_function
def _adding_code(offset: int, teams: int, stride: int) -> str:
    code = "".join(f"mov.f32 v{i}, 0.0;" for i in range(4 * MAX_SUMS))
    for i in range(MAX_SUMS):
        part, team = divmod(i, teams)
        four = ", ".join(f"v{4 * i + j}" for j in range(4))
        code += f"setp.gt.s32 p, $5, {part}; mapa.shared::cluster.u32 there, $4, {part};"
        code += f"@p ld.shared::cluster.v4.f32 {{{four}}}, [there + {offset + team * stride}];"
    code += "".join(f"mov.f32 ${i}, v{i};" for i in range(4))
    code += "".join(f"add.f32 ${i % 4}, ${i % 4}, v{i};" for i in range(4, 4 * MAX_SUMS))
    return f"{{.reg .pred p; .reg .b32 there; .reg .f32 v<{4 * MAX_SUMS}>; {code}}}"
