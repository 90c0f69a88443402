"""Shared memory, asynchronous copies and `wgmma` as PTX, for a kernel that runs its own pipeline on Hopper.

Triton cannot stage bytes whose layout it does not know. Here an address in shared memory is an int32, a tensor shaped
`[threads, 1, 1]` is one register, and a tuple of them is a matrix in the layout that the PTX manual gives it.
"""

import triton
import triton.language as tl

GATE_BYTES = tl.constexpr(16)
# The constant fields of a matrix descriptor: a swizzle of 128 bytes, and 1024 bytes from eight rows to the next.
_SWIZZLED_ROWS = tl.constexpr(1 << 62 | 1024 // 16 << 32 | 1 << 16)


@triton.jit
def own_shared_memory(BYTES: tl.constexpr) -> tl.tensor:
    """The address of the bytes that `launch` added for `extra_shared=BYTES`. They follow those that Triton uses."""
    # Triton declares `global_smem` only in a kernel where it uses some, as for this sum, which ptxas then removes.
    if tl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=True, pack=1) != 0:
        tl.inline_asm_elementwise("", "=r,r", [tl.sum(tl.arange(0, 512))], tl.int32, is_pure=False, pack=1)
    return tl.inline_asm_elementwise(
        f"{{.reg .b32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size;"
        f"sub.u32 $0, $0, {BYTES};}}",
        "=r", [], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def start_copy(target: tl.tensor, source: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Each thread copies 4 or 16 aligned bytes to shared memory."""
    CACHE: tl.constexpr = "cg" if BYTES == 16 else "ca"  # only 16 can go round L1
    tl.inline_asm_elementwise(
        f"{{.reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.{CACHE}.shared.global.L2::256B [$1], [$2], {BYTES};}}",
        "=r,r,l,r", [target, source, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def start_copy_or_zeros(target: tl.tensor, source: tl.tensor, wanted: tl.tensor, blank: tl.tensor) -> None:
    """As `start_copy` of 16 bytes, but where `blank` they are zeros."""
    tl.inline_asm_elementwise(
        "{.reg .pred p, q; setp.ne.b32 p, $3, 0; setp.ne.b32 q, $4, 0;"
        "@p cp.async.cg.shared.global [$1], [$2], 16, q;}",
        "=r,r,l,r,r", [target, source, wanted.to(tl.int32), blank.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def end_copy_group() -> None:
    tl.inline_asm_elementwise("cp.async.commit_group;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def layout_anchor(pointer: tl.tensor, never: tl.tensor) -> tl.tensor:
    """A load for each thread that does not happen. Triton gives its layout to all that depends on it."""
    return tl.load(pointer.to(tl.pointer_type(tl.int32)), never, 0)


@triton.jit
def wait_for_copies(address: tl.tensor, anchor: tl.tensor) -> tl.tensor:
    """Until all but the warp's last group have landed.

    Loads from the returned address stay behind this, and through `anchor` what they give stays in its thread.
    """
    return tl.inline_asm_elementwise(
        "cp.async.wait_group 1; bar.warp.sync -1; mov.b32 $0, $1;",
        "=r,r,r", [address, anchor], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def wait_for_team(address: tl.tensor, anchor: tl.tensor, team: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """As `wait_for_copies`, for those of all THREADS threads of a `team`."""
    return tl.inline_asm_elementwise(
        f"cp.async.wait_group 1; bar.sync $3, {THREADS}; mov.b32 $0, $1;",
        "=r,r,r,r", [address, anchor, team + 1], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def sync_warp() -> None:
    tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def open_gate(gate: tl.tensor) -> None:
    """A gate guards a buffer that all warps read. It is an mbarrier and a count of finished warps."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
        "@p mbarrier.init.shared::cta.b64 [$1], 1; @p st.shared.u32 [$1 + 8], 0; fence.proxy.async.shared::cta;}",
        "=&r,r", [gate], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def release(
    gate: tl.tensor, buffer: tl.tensor, source: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr, WARPS: tl.constexpr
) -> None:
    """This warp is done with `buffer`. The last of them starts to fill it from `source`, so that none has to wait."""
    tl.inline_asm_elementwise(
        "{.reg .pred p, q; mov.u32 $0, %laneid; setp.ne.b32 q, $4, 0; setp.eq.and.u32 p, $0, 0, q;"
        f"@p atom.relaxed.cta.shared.inc.u32 $0, [$1 + 8], {WARPS - 1}; setp.eq.and.u32 p, $0, {WARPS - 1}, p;"
        f"@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {BYTES};"
        f"@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], {BYTES}, [$1];}}",
        "=&r,r,r,l,r", [gate, buffer, source, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def acquire(gate: tl.tensor, fill: tl.tensor) -> None:
    """Waits for the buffer's `fill`th filling, counted from 0."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni WAIT;}",
        "=r,r,r", [gate, fill & 1], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def rounded_pair(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two float32 values as one word of two 16-bit floats."""
    return tl.inline_asm_elementwise(
        f"cvt.rn.{_type_name(DTYPE)}x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def zeros(thread: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A `total` of COUNT registers, which is for twice as many rows of b."""
    total: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        total += (tl.zeros(thread.shape, tl.float32),)
    return total


@triton.jit
def start_product(total: tl.tuple, a: tl.tuple, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Starts `total += a · bᵀ` over 64 values of k. Only another product may touch `total` until this one is done.

    `a` is the thread's two rows, of eight pairs each. `b` is an address and a multiple of 1024. A row there is eight
    pieces of 16 bytes, and piece `p` of row `r` lies at place `p ^ r % 8`.
    """
    descriptor = (b >> 4 & 0x3FFF).to(tl.int64) | _SWIZZLED_ROWS
    return tl.inline_asm_elementwise(
        _product_code(len(total), DTYPE), _in_place(len(total), 16 * ",r" + ",l"), total + a + (descriptor,),
        _floats(len(total)), is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def wait_for_products(total: tl.tuple, PENDING: tl.constexpr) -> tl.tuple:
    """Until only the last PENDING may be running. With none, the returned `total` can be read."""
    if PENDING:
        tl.inline_asm_elementwise(f"wgmma.wait_group.sync.aligned {PENDING};", "=r", [], tl.int32, False, 1)
        return total
    else:
        return tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0;", _in_place(len(total), ""), total, _floats(len(total)), False, 1
        )


@triton.jit
def small_product(total: tl.tuple, a: tl.tuple, b: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """`total + a · bᵀ` by `mma`, for eight rows of b. `a` is as in `start_product`, and `b` eight pairs of one row."""
    for STEP in tl.static_range(0, 8, 2):
        total = tl.inline_asm_elementwise(
            f"{_mma(DTYPE)} {{$0, $1, $2, $3}}, {{$8, $9, $10, $11}}, {{$12, $13}}, {{$0, $1, $2, $3}};",
            _in_place(4, 6 * ",r"), total + (a[STEP], a[8 + STEP], a[STEP + 1], a[9 + STEP], b[STEP], b[STEP + 1]),
            _floats(4), is_pure=False, pack=1,
        )  # fmt: skip
    return total


@triton.constexpr_function
def _mma(dtype: tl.dtype) -> str:
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{_type_name(dtype)}.{_type_name(dtype)}.f32"


@triton.constexpr_function
def _type_name(dtype: tl.dtype) -> str:
    return "bf16" if dtype == tl.bfloat16 else "f16"


@triton.constexpr_function
def _product_code(count: int, dtype: tl.dtype) -> str:
    name, total = _type_name(dtype), ", ".join(f"${i}" for i in range(count))
    upper, lower, descriptor = 2 * count, 2 * count + 8, 2 * count + 16
    steps = "".join(
        f"add.u64 tile, ${descriptor}, {i}; wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{name}.{name} "
        f"{{{total}}}, {{${upper + i}, ${lower + i}, ${upper + i + 1}, ${lower + i + 1}}}, tile, 1, 1, 1, 0;"
        for i in range(0, 8, 2)
    )
    return f"{{.reg .b64 tile; wgmma.fence.sync.aligned; {steps} wgmma.commit_group.sync.aligned;}}"


@triton.constexpr_function
def _in_place(count: int, rest: str) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)]) + rest


@triton.constexpr_function
def _floats(count: int) -> tuple[tl.dtype, ...]:
    return (tl.float32,) * count
