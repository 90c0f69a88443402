"""A consumer warpgroup of `attention_specialised`: the online softmax of 64 rows, for one job after another."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from lowbit.triton_kernels.flash.config import SPECIALISED
from lowbit.triton_kernels.flash.mainloop import softmax_step, transform
from lowbit.triton_kernels.flash.pipeline import Keys, Ring, arrive, read_job, stage, take_job, unhoisted, wait
from lowbit.triton_kernels.flash.producers import Shared
from lowbit.triton_kernels.flash.rows import key_ranges, query_rows, store_rows
from lowbit.triton_kernels.ptx.hopper import rounded_pair
from lowbit.triton_kernels.ptx.intrinsics import INF, rescale_if_needed
from lowbit.triton_kernels.runtime.triton_private import async_load

ROWS = gl.constexpr(SPECIALISED["rows"] // 2)
_QUADS, _WARPS = [[1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]  # how wgmma's accumulator spreads its rows
BY_LANE = gl.constexpr(gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], *_QUADS], _WARPS, [], [ROWS.value, 4]))


class Call(NamedTuple):
    """The kernel's arguments that only the consumers use, and the shared memory for their queries."""

    q: gl.tensor
    q_strides: gl.tuple
    results: gl.tuple
    inner_scale: gl.tensor
    outer_scale: gl.tensor
    queries: gl.shared_memory_descriptor


@gluon.jit
def consumer(shared: Shared, call: Call, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """A step starts q·k for one tile, and p·V for the tile before it, which runs during this tile's softmax.

    So a job's first step ends the job before it. The very first step has no V and the very last has no K: they multiply
    whatever the stage holds, and drop the result. One loop serves all steps, since a second copy of its body would
    overflow the instruction cache.
    """
    DTYPE: gl.constexpr = call.queries.dtype
    unused = gl.zeros((ROWS, CONFIG.keys), gl.float32, _mma_layout(CONFIG.keys))
    row = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, unused.type.layout))
    no_max, no_sums = gl.full((ROWS,), -INF, gl.float32, row.type.layout), gl.zeros((ROWS, 4), gl.float32, BY_LANE)
    acc, pairs = gl.zeros((ROWS, CONFIG.v_width), gl.float32, _mma_layout(CONFIG.v_width)), _paired(unused, DTYPE)
    row_max, sums, ended_max, ended_sums = no_max, no_sums, no_max, no_sums
    job, tile, step, step_before = 0, 0, 0, 0
    keys, first, last = Keys(job, job, job + 1, job, job), row, row  # placeholders that enter the loop
    _fetch_queries(shared, call, job, GROUP, CONFIG)

    while keys.count > 0:
        if step == 0:
            cta, keys = read_job(shared.jobs, job, shared.sizes)
            first, last = key_ranges(cta, row, (unhoisted(shared.ends[0]), unhoisted(shared.ends[1])), CONFIG)
            ended_max, ended_sums, row_max, sums = row_max, sums, no_max, no_sums
            async_copy.wait_group(0)
            fence_async_shared()
            tl.debug_barrier()

        weights = _operand(pairs, DTYPE, gl.DotOperandLayout(0, acc.type.layout, 2))
        wait(shared.k.full, tile, keys.count > 0)
        k = _matrix(shared.k, tile).permute((1, 0))
        products = warpgroup_mma(call.queries.index(GROUP), k, unused, use_acc=False, is_async=True)
        wait(shared.v.full, tile - 1, tile > 0)
        pending = warpgroup_mma(weights, _matrix(shared.v, tile - 1), acc, use_acc=step_before > 0, is_async=True)

        products = warpgroup_mma_wait(1, [products])
        arrive(shared.k.free, tile)
        if step == keys.count - 1:
            _fetch_queries(shared, call, job + 1, GROUP, CONFIG)
        scores = transform(products, call.inner_scale, CONFIG.transform)
        scores = _masked(scores, keys.start + step * CONFIG.keys, keys, first, last)
        p, rescale, row_max = softmax_step(scores, row_max, call.outer_scale)
        sums = _add_to_sums(sums, rescale, p)

        _end_basic_block(tile)
        acc, _ = warpgroup_mma_wait(0, [pending, weights])
        arrive(shared.v.free, tile - 1, tile > 0)
        pairs = _paired(p, DTYPE)
        if (step == 0) & (job > 0):
            _store(shared, call, job - 1, acc, ended_max, ended_sums, GROUP, CONFIG)
        acc = _rescaled(acc, rescale, CONFIG)
        ends_job = step + 1 == keys.count
        job, tile, step, step_before = job + ends_job.to(gl.int32), tile + 1, gl.where(ends_job, 0, step + 1), step


@gluon.jit
def _end_basic_block(not_negative: gl.tensor) -> None:
    """A branch that is never taken. Without it ptxas hoists the wait for p·V above the softmax."""
    gl.inline_asm_elementwise(
        "{.reg .pred p; setp.lt.s32 p, $1, 0; @!p bra.uni DONE; NEVER: nanosleep.u32 1; @p bra.uni NEVER; DONE:}",
        "=r,r", [not_negative], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _add_to_sums(sums: gl.tensor, rescale: gl.tensor, p: gl.tensor) -> gl.tensor:
    """Each of a row's four lanes sums its own columns, so that they need no shuffle before the job ends."""
    own = gl.sum(gl.sum(p.reshape(ROWS, p.shape[1] // 8, 4, 2), 3), 1)
    rescale = gl.convert_layout(rescale, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    return sums * rescale[:, None] + gl.convert_layout(own, sums.type.layout, assert_trivial=True)


@gluon.jit
def _fetch_queries(shared: Shared, call: Call, job: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
    tl.debug_barrier()  # all four warps are done with the queries that these replace
    cta = take_job(shared.jobs, job, shared.sizes)[0]
    row = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    rows = query_rows(cta, row, call.q, unhoisted(call.q_strides[:3]), CONFIG)
    channel = gl.arange(0, CONFIG.k_width, gl.SliceLayout(0, LAYOUT))[None, :]
    source = gl.multiple_of(rows[:, None] + channel, [16, 16])
    async_load(call.queries.index(GROUP), source, channel < CONFIG.dim)
    async_copy.commit_group()


@gluon.jit
def _masked(scores: gl.tensor, at: gl.tensor, keys: Keys, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    # Only the bits `j & 6` differ between threads. Without them j is a constant, and takes no registers.
    j = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    if at < keys.common_first:
        scores = gl.where(j & ~6 >= first[:, None] - at - (j & 6), scores, -INF)
    if at + scores.shape[1] - 1 > keys.common_last:
        scores = gl.where(j & ~6 <= gl.minimum(last, keys.stop - 1)[:, None] - at - (j & 6), scores, -INF)
    return scores


@gluon.jit
def _store(
    shared: Shared,
    call: Call,
    job: gl.tensor,
    acc: gl.tensor,
    row_max: gl.tensor,
    sums: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    cta = read_job(shared.jobs, job, shared.sizes)[0]
    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)
    poisoned = stage(shared.poisoned, job).slice(GROUP * ROWS, ROWS).load(row_sum.type.layout)
    arrive(shared.jobs.free, job)
    factor = gl.where(poisoned != 0, float("nan"), gl.where(row_sum == 0, 0.0, 1 / row_sum))
    out = acc * gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout))[:, None]
    out = out.to(call.results[0].dtype.element_ty)
    if out.dtype != gl.float32:
        out = gl.convert_layout(out, _store_layout(CONFIG.v_width))
    BY_ROW: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    row, channel = gl.arange(0, ROWS, BY_ROW), gl.arange(0, CONFIG.v_width, gl.SliceLayout(0, out.type.layout))
    max_logit, exp_sum = gl.convert_layout(row_max * call.outer_scale, BY_ROW), gl.convert_layout(row_sum, BY_ROW)
    store_rows(cta, GROUP * ROWS + row, channel[None, :], call.results, out, max_logit, exp_sum, CONFIG)


@gluon.constexpr_function
def _mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """One shuffle between neighbours gives each lane 8 bytes of a row, so that a store fills whole 32-byte sectors."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, [[0, 8], [0, 4], *_QUADS], _WARPS, [], [ROWS.value, columns])


@gluon.jit
def _paired(p: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Words of two 16-bit floats. As separate loop-carried values they would be unpacked and repacked every step."""
    even, odd = gl.split(p.reshape(p.shape[0], p.shape[1] // 2, 2))
    return rounded_pair(even, odd, DTYPE)


@gluon.jit
def _operand(pairs: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).reshape(pairs.shape[0], 2 * pairs.shape[1])
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def _rescaled(acc: gl.tensor, rescale: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    rescale = gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    return rescale_if_needed(acc, rescale, acc.shape[1] // 2) if CONFIG.v_width >= 256 else acc * rescale


@gluon.jit
def _matrix(ring: Ring, tile: gl.tensor) -> gl.shared_memory_descriptor:
    return stage(ring.entries, tile).reshape([ring.entries.shape[2], ring.entries.shape[4]])
