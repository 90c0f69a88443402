"""The warps that feed the consumers of `attention_specialised`: a scheduler, a loader and a checker of V."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from lowbit.triton_kernels.flash.mainloop import in_range
from lowbit.triton_kernels.flash.pipeline import Keys, Ring, arrive, stage, take_job, wait, wait_until_free, write_job
from lowbit.triton_kernels.flash.rows import key_ranges, key_span, nth_work
from lowbit.triton_kernels.ptx.intrinsics import is_finite
from lowbit.triton_kernels.runtime.triton_private import reinterpret_shared, tma_load

CHECKER_WARPS = gl.constexpr(2)
# A job is claimed this many tiles before the loader needs it: early enough to hide the latency, and late enough that it
# goes to an SM that is about to be idle.
LOOKAHEAD = gl.constexpr(2)
SUBTILE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [CHECKER_WARPS.value, 1], [1, 0]))  # 16 bytes for each thread


class Shared(NamedTuple):
    """What all the warps of a CTA know.

    Attributes:
        sizes: The first four fields of `Work`.
        ends: The sources of each query's first and last key.
        job_wanted: An mbarrier by which the loader asks for the next job.
        v_loaded: For each stage of V, the mbarrier of its TMA load. The stage is full once the checker has passed it.
        poisoned: For each stage of `jobs`, the rows that have a non-finite value of V in their range.
    """

    sizes: gl.tuple
    ends: gl.tuple
    jobs: Ring
    k: Ring
    v: Ring
    job_wanted: gl.shared_memory_descriptor
    v_loaded: gl.shared_memory_descriptor
    poisoned: gl.shared_memory_descriptor


@gluon.jit
def scheduler(shared: Shared, claimed: gl.tensor, total: gl.tensor, CONFIG: gl.constexpr) -> None:
    """A CTA's first job is its own index. It claims the others from a counter, since jobs differ in length."""
    row = gl.arange(0, CONFIG.rows, gl.BlockedLayout([CONFIG.rows // 32], [32], [1], [0]))
    index, job = gl.program_id(0), 0
    more = index < total
    while more:
        more = index < total
        cta = nth_work(gl.minimum(index, total - 1), total, *shared.sizes, CONFIG)
        first, last = key_ranges(cta, row, shared.ends, CONFIG)
        start, stop = key_span(cta, first, last, CONFIG)
        count = gl.maximum(gl.cdiv(stop - start, CONFIG.keys), 1)  # with no key in range, one tile that is all masked
        keys = Keys(start, stop, gl.where(more, count, 0), gl.max(first), gl.minimum(gl.min(last), stop - 1))
        wait_until_free(shared.jobs, job)
        stage(shared.poisoned, job).store(gl.zeros_like(row).to(gl.int8))
        write_job(shared.jobs, job, cta, keys)
        index = total
        if more & (total > gl.num_programs(0)):
            wait(shared.job_wanted, job)
            index = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
        job += 1


@gluon.jit
def loader(shared: Shared, k: gl.tensor, v: gl.tensor, CONFIG: gl.constexpr) -> None:
    job, tile = 0, 0
    cta, keys = take_job(shared.jobs, job, shared.sizes)
    while keys.count > 0:
        for step in range(keys.count):
            arrive(shared.job_wanted, job, step == gl.maximum(keys.count - LOOKAHEAD, 0))
            where = cta.b, keys.start + step * CONFIG.keys, cta.kv_head, 0
            _fill(shared.k, tile, k, where, shared.k.full)
            _fill(shared.v, tile, v, where, shared.v_loaded)
            tile += 1
        job += 1
        cta, keys = take_job(shared.jobs, job, shared.sizes)


@gluon.jit
def _fill(ring: Ring, tile: gl.tensor, source: gl.tensor, where: gl.tuple, done: gl.shared_memory_descriptor) -> None:
    wait_until_free(ring, tile)
    mbarrier.expect(stage(done, tile), source.block_type.nbytes)
    tma_load(source, where, stage(done, tile), stage(ring.entries, tile))


@gluon.jit
def checker(shared: Shared, CONFIG: gl.constexpr) -> None:
    """A masked key has p = 0, but 0 · NaN would still reach the row. So V is checked where some key may be masked."""
    job, tile = 0, 0
    keys = take_job(shared.jobs, job, shared.sizes)[1]
    while keys.count > 0:
        for step in range(keys.count):
            at, subtiles = keys.start + step * CONFIG.keys, _subtiles(stage(shared.v.entries, tile))
            wait(shared.v_loaded, tile)
            if (at < keys.common_first) | (at + CONFIG.keys - 1 > keys.common_last):
                if not _all_finite(subtiles):
                    _zero_non_finite(subtiles, at, shared, job, CONFIG)
            arrive(shared.v.full, tile)
            tile += 1
        job += 1
        keys = take_job(shared.jobs, job, shared.sizes)[1]


@gluon.jit
def _subtiles(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """8 keys by 64 channels each. A tile is stored in panels of 64 channels, and is swizzled only within a key."""
    return reinterpret_shared(tile, tile.dtype, [tile.numel // 512, 8, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _all_finite(subtiles: gl.shared_memory_descriptor) -> gl.tensor:
    zeros = gl.zeros((8, 64), subtiles.dtype, SUBTILE)
    zero_or_nan = zeros
    for first in range(0, subtiles.shape[0], 4):
        for i in gl.static_range(4):
            zero_or_nan = gl.fma(subtiles.index(first + i).load(SUBTILE), zeros, zero_or_nan)
    return gl.max(gl.max((zero_or_nan != 0).to(gl.int32), 1)) == 0


@gluon.jit
def _zero_non_finite(subtiles: gl.tensor, at: gl.tensor, shared: Shared, job: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Zeroes the non-finite values in a tile of V, and marks as poisoned the rows that do not mask them."""
    BY_ROW: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [CHECKER_WARPS, 1], [0, 1])
    for i in range(subtiles.shape[0]):
        subtile = subtiles.index(i).load(SUBTILE)
        bad_key = gl.min(is_finite(subtile).to(gl.int32), 1) == 0
        if gl.max(bad_key.to(gl.int32)) != 0:
            subtiles.index(i).store(gl.where(is_finite(subtile), subtile, 0.0))
            fence_async_shared()
            cta, keys = take_job(shared.jobs, job, shared.sizes)
            first, last = key_ranges(cta, gl.arange(0, CONFIG.rows, gl.SliceLayout(1, BY_ROW)), shared.ends, CONFIG)
            j = at + i * 8 % CONFIG.keys + gl.arange(0, 8, gl.SliceLayout(0, BY_ROW))
            bad = gl.convert_layout(bad_key.to(gl.int32), j.type.layout)
            found = gl.max(gl.where(in_range(j, first, gl.minimum(last, keys.stop - 1)), bad[None, :], 0), 1)
            poisoned = stage(shared.poisoned, job)
            poisoned.store(poisoned.load(found.type.layout) | found.to(gl.int8))
    tl.debug_barrier()
