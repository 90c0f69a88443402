"""Tiles of 32 to 128 rows of 16-bit x on Hopper. Each weight is rounded once to the type of x.

Every warp copies its 16 rows of w through a ring in shared memory, and decodes a quarter of a span while the tensor
cores multiply the one before. Spans of x pass through a ring that all warps read. No barrier joins them in the loop.
"""

import functools

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import packed, staged_decoder
from lowbit.triton_kernels.formats.registers import stacked
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.formats.staging import copy_span, scales_ahead, source_of
from lowbit.triton_kernels.matmul.arrange import arrange
from lowbit.triton_kernels.matmul.fragments import store_total, weight_operand
from lowbit.triton_kernels.matmul.operands import NO_ROUTING, Output, Routing, matrix_for, tile_count
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start
from lowbit.triton_kernels.matmul.residence import padded, resident
from lowbit.triton_kernels.matmul.split import MAX_PARTS, Split, add_parts, split_for
from lowbit.triton_kernels.ptx import hopper
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 128


def multiply(
    plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING
) -> None:
    """A program takes `tokens` tokens, 32, 64 or 128."""
    m, (n, k), processors = out.y.shape[0], w.shape[-2:], plan.gpu.sms
    F, weights, token_tiles = staged_decoder(w, 256), packed(plan, w, k), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"staged, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps = cdiv(n, rows) * token_tiles, rows // 16
    shared = 2 * (512 * tokens + rows * F.pitch.value + hopper.GATE_BYTES.value)
    parts = _parts(tiles, cdiv(k, 256), warps // 4, tokens, resident(warps, registers, shared), processors)

    split = split_for(plan, tiles, parts, rows * tokens)
    arranged = arrange(plan, x, m, w.format, tokens, split, routing, swizzled=True)
    plan.launch(
        matmul_staged, (tiles * parts,), arranged, weights, out, split, routing, m, n, weights.data.nbytes,
        token_tiles, parts, F=F, TOKENS=tokens, ROWS=rows, SHARED=shared, num_warps=warps, num_stages=1,
        maxnreg=registers, extra_shared=padded(shared, cdiv(tiles * parts, processors)),
    )  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _parts(tiles: int, spans: int, groups: int, tokens: int, resident: int, processors: int) -> int:
    """Into how many parts to split k, by a model of the busiest processor's time that was fitted on an H100.

    Its unit is the time for one span in one of a program's `groups` of four warps.
    """

    def time(parts: int) -> float:
        programs = cdiv(tiles * parts, processors)
        loop = (programs * groups + 0.75 * cdiv(programs, resident)) * cdiv(spans, parts)
        return loop + programs * groups + (programs * groups * tokens / 32 + 3 if parts > 1 else 0)

    return min(range(1, min(spans, MAX_PARTS) + 1), key=time)


@triton.jit(do_not_specialize=["m", "nbytes", "token_tiles", "parts"])
def matmul_staged(
    arranged: tl.tensor,
    w: tl.tuple,
    out: Output,
    split: Split,
    routing: Routing,
    m: tl.tensor,
    n: tl.tensor,
    nbytes: tl.int64,
    token_tiles: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SHARED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes ROWS rows of w, one tile of tokens and one of `parts` ranges of k. Each ring has two slots."""
    DTYPE: tl.constexpr = arranged.dtype.element_ty
    WARPS: tl.constexpr = ROWS // 16
    X_BYTES: tl.constexpr = 2 * TOKENS * SPAN
    W_BYTES: tl.constexpr = ROWS * F.pitch
    x_ring = hopper.own_shared_memory(SHARED)
    w_ring = x_ring + 2 * X_BYTES
    gates = w_ring + 2 * W_BYTES
    hopper.open_gate(gates)
    hopper.open_gate(gates + hopper.GATE_BYTES)

    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    first_row, token_tile = tile // token_tiles * ROWS, tile % token_tiles
    matrix, k = matrix_for(token_tile * TOKENS, m, n, w.k, routing)
    spans = tl.cdiv(k, SPAN)
    first, end = part * spans // parts, (part + 1) * spans // parts
    thread = tl.arange(0, 32 * WARPS)[:, None, None]
    row, column = thread // 4 * 2, paired_column(thread % 4, F.partner)  # a quad takes two neighbouring rows
    matrix = tl.where(first < end, matrix, 0)  # an absent expert has none
    rows = matrix + tl.minimum(first_row + row, n - 1), matrix + tl.minimum(first_row + row + 1, n - 1)

    # The kernel ahead is `arrange`, which writes no weights and has waited for whatever did.
    source = source_of(w, matrix + first_row, nbytes, F)
    copy_span(source, w_ring, thread // 32 * 16, thread % 32, first, first < end, F)
    scales = scales_ahead(w, rows, first * SPAN + column, F)
    tl.debug_barrier()
    wait_for_previous_kernel(PDL)
    arranged += (token_tile.to(tl.int64) * spans + first) * (TOKENS * SPAN)
    for SLOT in tl.static_range(2):
        gate, x_slot = gates + hopper.GATE_BYTES * SLOT, x_ring + SLOT * X_BYTES
        hopper.release(gate, x_slot, arranged + SLOT * TOKENS * SPAN, first + SLOT < end, X_BYTES, WARPS)

    anchor = hopper.layout_anchor(split.arrived + thread, n < 0)
    total = hopper.zeros(thread, TOKENS // 2)
    for span in range(first, end):
        let_next_kernel_start(span + 1 == end, PDL and TOKENS == 32)  # wider tiles lose by it
        slot, fill = (span - first) & 1, (span - first) >> 1
        gate, x_slot = gates + hopper.GATE_BYTES * slot, x_ring + slot * X_BYTES
        copy_span(source, w_ring + (1 - slot) * W_BYTES, thread // 32 * 16, thread % 32, span + 1, span + 1 < end, F)
        address = hopper.wait_for_copies(w_ring + slot * W_BYTES, anchor)
        present, scales = scales, scales_ahead(w, rows, (span + 1) * SPAN + column, F)
        for RUN in tl.static_range(4):
            operand = weight_operand(w, source, address, present, (row, span, column), RUN, F, DTYPE)
            if RUN == 0:
                hopper.acquire(gate, fill)
            total = hopper.start_product(total, operand, x_slot + RUN * (X_BYTES // 4), DTYPE)
            # With a product still running at the end of the loop, ptxas would wait for every single one.
            total = hopper.wait_for_products(total, 1 if RUN < 3 else 0)
        hopper.release(gate, x_slot, arranged + 2 * TOKENS * SPAN, span + 2 < end, X_BYTES, WARPS)
        arranged += TOKENS * SPAN

    sums = stacked(total).reshape(32 * WARPS, TOKENS // 8, 4)
    place = (tl.arange(0, TOKENS // 8)[None, :, None] * (32 * WARPS) + thread) * 4 + tl.arange(0, 4)[None, None, :]
    last, sums = add_parts(split, sums, place, tile, part, parts)
    if last:
        store_total(out, sums, thread, True, token_tile * TOKENS, first_row, m, n, routing)
