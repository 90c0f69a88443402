"""Tiles of 8 or 16 rows of 16-bit x on Hopper, in one launch. Each weight is rounded once to the type of x.

The weights pass through shared memory as in `staged`, but go to `mma`, which leaves the order of k free. So x needs no
arranging: each lane reads the part of it that matches its own run. Teams of warps share out k, and so do the programs
of a cluster, which add their sums in shared memory.
"""

import functools

import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import packed, staged_decoder
from lowbit.triton_kernels.formats.registers import shared_load, stacked, unstacked
from lowbit.triton_kernels.formats.runs import SPAN, paired_column
from lowbit.triton_kernels.formats.staging import copy_span, scales_ahead, source_of
from lowbit.triton_kernels.matmul.fragments import gathered_token_at, store_total, weight_operand
from lowbit.triton_kernels.matmul.operands import (
    NO_ROUTING,
    Output,
    Routing,
    aligned_rows,
    matrix_for,
    row_of_x,
    tile_count,
)
from lowbit.triton_kernels.matmul.overlap import let_next_kernel_start, prefetch_rows
from lowbit.triton_kernels.matmul.residence import padded, resident
from lowbit.triton_kernels.ptx import cluster, hopper
from lowbit.triton_kernels.ptx.intrinsics import wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan
from lowbit.triton_kernels.tuning import tiles_for

MAX_TOKENS = 16


def multiply(
    plan: Plan, x: Buffer, w: QuantizedTensor, out: Output, tokens: int, routing: Routing = NO_ROUTING
) -> None:
    """A program takes `tokens` tokens, 8 or 16."""
    m, (n, k), x, processors = out.y.shape[0], w.shape[-2:], aligned_rows(plan, x), plan.gpu.sms
    F, weights, token_tiles = staged_decoder(w, 256), packed(plan, w, k), tile_count(m, tokens, routing)
    tile = tiles_for(plan.gpu.capability)[f"clustered, tokens {tokens}"]
    rows, registers = tile["rows"], tile["registers"]
    tiles, warps, team_shared = cdiv(n, rows) * token_tiles, rows // 16, 2 * (512 * tokens + rows * F.pitch.value)
    teams, parts = _split(tiles, cdiv(k, 256), warps, resident(warps, registers, team_shared), processors)
    plan.launch(
        matmul_clustered, (tiles,), x, weights, out, routing, x.strides[0], m, n, weights.data.nbytes, token_tiles,
        parts, F=F, TOKENS=tokens, ROWS=rows, TEAMS=teams, num_warps=teams * warps, num_stages=1, maxnreg=registers,
        cluster=parts, extra_shared=padded(teams * team_shared, _busiest(tiles, parts, processors)),
    )  # fmt: skip


def _busiest(tiles: int, parts: int, processors: int) -> int:
    """The most programs that a processor gets. A cluster needs neighbours, so those above two leave some idle."""
    return cdiv(tiles * parts, processors if parts <= 2 else processors * 3 // 4)


@functools.lru_cache(maxsize=4096)
def _split(tiles: int, spans: int, warps: int, resident_teams: int, processors: int) -> tuple[int, int]:
    """The teams of `warps` warps in a program, and the programs in a cluster, by a model that was fitted on an H100.

    Its unit is the time for one span in four warps of the busiest processor.
    """

    def time(split: tuple[int, int]) -> float:
        teams, parts = split
        busy = _busiest(tiles, parts, processors) * teams
        work = busy * warps / 4
        return (work + 0.5 * cdiv(busy, resident_teams)) * cdiv(spans, teams * parts) + work

    most = min(spans, cluster.MAX_SUMS)
    splits = [(teams, parts) for teams in (1, 2, 4) if teams <= resident_teams for parts in range(1, most // teams + 1)]
    return min(splits, key=time)


@triton.jit(do_not_specialize=["m", "n", "nbytes", "token_tiles", "parts"])
def matmul_clustered(
    x: tl.tensor,
    w: tl.tuple,
    out: Output,
    routing: Routing,
    x_stride: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    nbytes: tl.int64,
    token_tiles: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    TEAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes ROWS rows of w, one tile of tokens and one of `parts` ranges of k, a span for each team a step.

    A team has a ring of two slots, and a slot holds a span of x and then one of w.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    THREADS: tl.constexpr = 2 * ROWS  # in a team
    X_BYTES: tl.constexpr = 2 * TOKENS * SPAN
    SLOT: tl.constexpr = X_BYTES + ROWS * F.pitch
    every = tl.arange(0, TEAMS * THREADS)[:, None, None]
    team, thread, warp, lane = every // THREADS, every % THREADS, every % THREADS // 32, every % 32
    ring = hopper.own_shared_memory(TEAMS * 2 * SLOT) + team * (2 * SLOT)

    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    first_row, position = tile // token_tiles * ROWS, tile % token_tiles * TOKENS
    last_span, steps = tl.cdiv(w.k, SPAN) - 1, tl.cdiv(w.k, TEAMS * SPAN)
    first, end = part * steps // parts, (part + 1) * steps // parts
    if PDL and routing.experts is None:  # the kernel ahead may still be choosing the experts
        prefetch_rows(w, first_row, first * TEAMS, n, F, ROWS, TEAMS, TEAMS * THREADS)
    wait_for_previous_kernel(PDL)
    matrix, k = matrix_for(position, m, n, w.k, routing)
    if routing.experts is not None:
        matrix, end = tl.where(k > 0, matrix, 0), tl.where(k > 0, end, first)  # an absent expert has none
    row, column = thread // 4 * 2, paired_column(lane % 4, F.partner)  # a quad takes two neighbouring rows
    rows = matrix + tl.minimum(first_row + row, n - 1), matrix + tl.minimum(first_row + row + 1, n - 1)
    source, first_span = source_of(w, matrix + first_row, nbytes, F), first * TEAMS + team
    copy_span(source, ring + X_BYTES, 16 * warp, lane, tl.minimum(first_span, last_span), first < end, F)
    token = gathered_token_at(position + thread // (THREADS // TOKENS), m, routing)
    x += row_of_x(token, routing) * x_stride
    _copy_x(x, ring, thread, first_span, w.k, (token >= 0) & (first < end), THREADS // TOKENS, F)
    scales = scales_ahead(w, rows, first_span * SPAN + column, F)

    anchor = hopper.layout_anchor(w.data + 4 * every, n < 0)
    total = hopper.zeros(every, TOKENS // 2)
    for step in range(first, end):
        slot, more, span = (step - first) & 1, step + 1 < end, step * TEAMS + team
        let_next_kernel_start(step + 1 >= end, PDL)
        other = ring + (1 - slot) * SLOT
        copy_span(source, other + X_BYTES, 16 * warp, lane, tl.minimum(span + TEAMS, last_span), more, F)
        address = hopper.wait_for_team(ring + slot * SLOT, anchor, team, THREADS)
        _copy_x(x, other, thread, span + TEAMS, w.k, (token >= 0) & more, THREADS // TOKENS, F)
        present, scales = scales, scales_ahead(w, rows, (span + TEAMS) * SPAN + column, F)
        at = row, tl.minimum(span, last_span), column
        for RUN in tl.static_range(4):
            a = weight_operand(w, source, address + X_BYTES, present, at, RUN, F, DTYPE)
            piece = (column + RUN % 2 * F.partner) // 8
            sums = ()
            for EIGHT in tl.static_range(TOKENS // 8):
                b = ()
                for HALF in tl.static_range(2):
                    place = _place(lane // 4, piece + HALF, F) + (16 * EIGHT + RUN // 2) * SPAN
                    b += unstacked(shared_load(address + place, 4))
                sums += hopper.small_product(total[4 * EIGHT : 4 * EIGHT + 4], a, b, DTYPE)
            total = sums

    finishes = (team == 0) & (part == parts - 1)
    if parts * TEAMS > 1:
        own = ring + X_BYTES + 16 * warp * F.pitch + 16 * lane
        total = cluster.add_over_cluster(total, own, parts, finishes, TEAMS, 2 * SLOT)
    store_total(out, stacked(total), thread, finishes, position, first_row, m, n, routing)
    if parts > 1:
        cluster.leave_cluster()


@triton.jit
def _copy_x(
    x: tl.tensor,
    slot: tl.tensor,
    thread: tl.tensor,
    span: tl.tensor,
    k: tl.tensor,
    wanted: tl.tensor,
    PER_TOKEN: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Starts one group of copies, in which PER_TOKEN threads share a token's span. Past its row's end it is zeros."""
    for FIRST in tl.static_range(0, SPAN // 8, PER_TOKEN):
        piece = FIRST + thread % PER_TOKEN
        start, target = span * SPAN + 8 * piece, slot + _place(thread // PER_TOKEN, piece, F)
        hopper.start_copy_or_zeros(target, x + tl.minimum(start, k - 8), wanted, start >= k)
    hopper.end_copy_group()


@triton.jit
def _place(token: tl.tensor, piece: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Where a token's piece of 16 bytes lies in a slot. The eight that two quads read at once share no bank."""
    FREE_BIT: tl.constexpr = 1 if F.partner == 64 else F.partner // 8  # one in which a quad's pieces do not differ
    return token * 2 * SPAN + (piece ^ piece // 8 % 2 ^ token % 2 * FREE_BIT) * 16
