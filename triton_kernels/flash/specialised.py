"""Warp-specialised prefill on Hopper, in Gluon.

A producer warpgroup loads K and V by TMA into two ring buffers. Two consumer warpgroups take 64 rows each. They read
the same tiles but do not synchronise with each other, so the tensor cores work for one while the other computes its
softmax.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lowbit.triton_kernels.flash.config import SPECIALISED
from lowbit.triton_kernels.flash.mainloop import in_range, softmax_step, transform
from lowbit.triton_kernels.flash.rows import (
    VARYING,
    Work,
    key_ranges,
    key_span,
    query_rows,
    store_rows,
    this_cta,
)
from lowbit.triton_kernels.ptx.hopper import rounded_pair
from lowbit.triton_kernels.ptx.intrinsics import INF, is_finite, rescale_if_needed, wait_for_previous_kernel
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.triton_private import reinterpret_shared, tma_load

STAGES = gl.constexpr(SPECIALISED["stages"])
GROUP_ROWS = gl.constexpr(SPECIALISED["rows"] // 2)
# For rows of 16-bit values: each thread takes 16 bytes.
PLAIN = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Ring(NamedTuple):
    """Stages of K or V. Each has an mbarrier for being full, and one for both consumers having released it."""

    tiles: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Keys(NamedTuple):
    """A CTA reads `count` tiles from key `start` on. All its rows see the keys `common_first` to `common_last`."""

    start: gl.tensor
    stop: gl.tensor
    count: gl.tensor
    common_first: gl.tensor
    common_last: gl.tensor


def descriptor(x: Buffer, shape: list[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    return TensorDescriptor(x, shape, strides, block, gl.NVMMASharedLayout(128, 16, len(block)))


@gluon.jit(do_not_specialize=VARYING)
def attention_specialised(
    q: gl.tensor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    results: gl.tuple,
    q_strides: gl.tuple,
    k_strides: gl.tuple,
    v_strides: gl.tuple,
    first: gl.tensor,
    first_batch_stride: gl.tensor,
    first_stride: gl.tensor,
    last: gl.tensor,
    last_batch_stride: gl.tensor,
    last_stride: gl.tensor,
    batch: gl.tensor,
    q_len: gl.tensor,
    kv_len: gl.tensor,
    splits: gl.tensor,
    inner_scale: gl.tensor,
    outer_scale: gl.tensor,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """The arguments are those of the portable kernel. The strides of k and v are unused here."""
    cta = this_cta(batch, q_len, kv_len, splits, CONFIG)
    ends = (first, first_batch_stride, first_stride), (last, last_batch_stride, last_stride)
    rings = _ring(k), _ring(v)
    v_loaded = _barriers(1, 1).index(0)
    row = gl.arange(0, CONFIG.rows, gl.BlockedLayout([4], [32], [4], [0]))
    poisoned = gl.allocate_shared_memory(gl.int32, [CONFIG.rows], gl.SwizzledSharedLayout(1, 1, 1, [0]), 0 * row)
    shared_layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    queries = gl.allocate_shared_memory(k.dtype, [CONFIG.rows, CONFIG.k_width], shared_layout)

    wait_for_previous_kernel(PDL)
    first_key, last_key = key_ranges(cta, row, ends, CONFIG)
    start, stop = key_span(cta, first_key, last_key, CONFIG)
    count = gl.maximum(gl.cdiv(stop - start, CONFIG.keys), 1)  # with no key in range, one tile that is all masked
    keys = Keys(start, stop, count, gl.max(first_key), gl.minimum(gl.min(last_key), stop - 1))

    work = cta, ends, keys, rings, poisoned
    rest = q, q_strides, queries, results, inner_scale, outer_scale
    gl.warp_specialize(
        [
            (_consumer, (work, rest, 0, CONFIG)),
            (_consumer, (work, rest, GROUP_ROWS, CONFIG)),
            (_producer, (work, k, v, v_loaded, CONFIG)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _producer(work: gl.tuple, k: gl.tensor, v: gl.tensor, v_loaded: gl.tensor, CONFIG: gl.constexpr) -> None:
    """A masked key has p = 0, but 0 · NaN would still reach the row. So V is checked where some key may be masked."""
    cta, _, keys, rings, _ = work
    checked = 0
    _fill(rings[0], 0, k, cta, keys.start, rings[0].full.index(0))
    for step in range(keys.count):
        stage, at = step % STAGES, keys.start + step * CONFIG.keys
        if step + 1 < keys.count:  # K stays a tile ahead, so that it never waits for a check
            _fill(rings[0], step + 1, k, cta, at + CONFIG.keys, rings[0].full.index((step + 1) % STAGES))
        if _at_edge(keys, at, CONFIG):
            _fill(rings[1], step, v, cta, at, v_loaded)
            mbarrier.wait(v_loaded, checked & 1)
            checked += 1
            if not _all_finite(rings[1].tiles.index(stage)):
                _zero_non_finite(rings[1].tiles.index(stage), at, work, CONFIG)
            tl.debug_barrier()
            mbarrier.arrive(rings[1].full.index(stage))
        else:
            _fill(rings[1], step, v, cta, at, rings[1].full.index(stage))


@gluon.jit
def _subtiles(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """16 keys by 64 channels each. A tile is stored in panels of 64 channels, and is swizzled only within a key."""
    return reinterpret_shared(tile, tile.dtype, [tile.numel // 1024, 16, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _all_finite(values: gl.shared_memory_descriptor) -> gl.tensor:
    subtiles, zeros = _subtiles(values), gl.zeros((16, 64), values.dtype, PLAIN)
    zero_or_nan = zeros
    for first in range(0, subtiles.shape[0], 2):
        for i in gl.static_range(2):
            zero_or_nan = gl.fma(subtiles.index(first + i).load(PLAIN), zeros, zero_or_nan)
    return gl.sum(gl.sum(zero_or_nan.to(gl.float32), 1)) == 0


@gluon.jit
def _zero_non_finite(values: gl.tensor, at: gl.tensor, work: gl.tuple, CONFIG: gl.constexpr) -> None:
    """Zeroes the non-finite values in a tile of V, and marks as poisoned the rows that do not mask them."""
    cta, ends, keys, _, poisoned = work
    BY_ROW: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1])
    subtiles = _subtiles(values)
    for i in range(subtiles.shape[0]):
        subtile = subtiles.index(i).load(PLAIN)
        bad_key = gl.min(is_finite(subtile).to(gl.int32), 1) == 0
        if gl.max(bad_key.to(gl.int32)) != 0:
            subtiles.index(i).store(gl.where(is_finite(subtile), subtile, 0.0))
            fence_async_shared()
            first, last = key_ranges(cta, gl.arange(0, CONFIG.rows, gl.SliceLayout(1, BY_ROW)), ends, CONFIG)
            j = at + i * 16 % CONFIG.keys + gl.arange(0, 16, gl.SliceLayout(0, BY_ROW))
            bad = gl.convert_layout(bad_key.to(gl.int32), j.type.layout)
            found = gl.max(gl.where(in_range(j, first, gl.minimum(last, keys.stop - 1)), bad[None, :], 0), 1)
            poisoned.store(poisoned.load(found.type.layout) | found)


@gluon.jit
def _consumer(work: gl.tuple, rest: gl.tuple, FIRST: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """The p·V wgmma of one tile runs during the softmax of the next tile's scores."""
    cta, ends, keys, rings, poisoned = work
    q, q_strides, all_queries, results, inner_scale, outer_scale = rest
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.keys, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.v_width, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    DTYPE: gl.constexpr = all_queries.dtype

    q_rows = query_rows(cta, FIRST + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, PLAIN)), q, q_strides, CONFIG)
    channel = gl.arange(0, CONFIG.k_width, gl.SliceLayout(0, PLAIN))[None, :]
    queries = all_queries.slice(FIRST, GROUP_ROWS)
    queries.store(gl.load(q_rows[:, None] + channel.to(gl.int64) * q_strides[3], channel < CONFIG.dim, 0.0))
    fence_async_shared()
    first, last = key_ranges(cta, FIRST + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES)), ends, CONFIG)
    ranges = first, gl.minimum(last, keys.stop - 1)
    tl.debug_barrier()

    unused = gl.zeros((GROUP_ROWS, CONFIG.keys), gl.float32, SCORES)
    row_max = gl.full((GROUP_ROWS,), -INF, gl.float32, gl.SliceLayout(1, SCORES))
    if CONFIG.k_width <= 128 and CONFIG.v_width <= 128:  # there are registers to spare
        queries = queries.load(gl.DotOperandLayout(0, SCORES, 2))
    products = warpgroup_mma(queries, _acquire(rings[0], 0).permute((1, 0)), unused, use_acc=False)
    _release(rings[0], 0)
    p, rescale, row_max = softmax_step(_scores(products, keys, 0, ranges, inner_scale, CONFIG), row_max, outer_scale)
    row_sum, acc = gl.sum(p, 1), gl.zeros((GROUP_ROWS, CONFIG.v_width), gl.float32, OUT)
    pairs = _paired(p, DTYPE)
    for step in range(1, keys.count):
        weights = _operand(pairs, DTYPE, OPERAND)
        tile = _acquire(rings[0], step).permute((1, 0))
        products = warpgroup_mma(queries, tile, unused, use_acc=False, is_async=True)
        acc = warpgroup_mma(weights, _acquire(rings[1], step - 1), _rescaled(acc, rescale, CONFIG), is_async=True)
        products = warpgroup_mma_wait(1, [products])
        _release(rings[0], step)
        p, rescale, row_max = softmax_step(
            _scores(products, keys, step, ranges, inner_scale, CONFIG), row_max, outer_scale
        )
        row_sum = row_sum * rescale + gl.sum(p, 1)
        acc, _ = warpgroup_mma_wait(0, [acc, weights])
        _release(rings[1], step - 1)
        pairs = _paired(p, DTYPE)
    weights = _operand(pairs, DTYPE, OPERAND)
    acc = warpgroup_mma(weights, _acquire(rings[1], keys.count - 1), _rescaled(acc, rescale, CONFIG))

    BY_ROW: gl.constexpr = gl.SliceLayout(1, OUT)
    row_max, row_sum = gl.convert_layout(row_max, BY_ROW), gl.convert_layout(row_sum, BY_ROW)
    factor = gl.where(row_sum == 0, 0.0, 1 / row_sum)
    factor = gl.where(poisoned.slice(FIRST, GROUP_ROWS).load(BY_ROW) != 0, float("nan"), factor)
    row, channel = FIRST + gl.arange(0, GROUP_ROWS, BY_ROW), gl.arange(0, CONFIG.v_width, gl.SliceLayout(0, OUT))
    store_rows(cta, row, channel[None, :], results, acc * factor[:, None], row_max * outer_scale, row_sum, CONFIG)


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
def _scores(
    products: gl.tensor, keys: Keys, step: gl.tensor, ranges: gl.tuple, inner_scale: gl.tensor, CONFIG: gl.constexpr
) -> gl.tensor:
    scores, at = transform(products, inner_scale, CONFIG.transform), keys.start + step * CONFIG.keys
    if _at_edge(keys, at, CONFIG):
        j = gl.arange(0, CONFIG.keys, gl.SliceLayout(0, products.type.layout))[None, :]
        # Only these two bits of j differ between threads. Without them it is a constant, and takes no registers.
        first, last = ranges[0][:, None] - at - (j & 6), ranges[1][:, None] - at - (j & 6)
        scores = gl.where((j & ~6 >= first) & (j & ~6 <= last), scores, -INF)
    return scores


@gluon.jit
def _rescaled(acc: gl.tensor, rescale: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    rescale = gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    return rescale_if_needed(acc, rescale, acc.shape[1] // 2) if CONFIG.v_width >= 256 else acc * rescale


@gluon.jit
def _at_edge(keys: Keys, at: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return (at < keys.common_first) | (at + CONFIG.keys - 1 > keys.common_last)


@gluon.jit
def _ring(source: gl.tensor) -> Ring:
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)
    return Ring(tiles, _barriers(STAGES, 1), _barriers(STAGES, 2))


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def _fill(ring: Ring, step: gl.tensor, source: gl.tensor, cta: Work, at: gl.tensor, done: gl.tensor) -> None:
    mbarrier.wait(ring.free.index(step % STAGES), step // STAGES & 1 ^ 1)  # the first wait on a stage passes at once
    mbarrier.expect(done, source.block_type.nbytes)
    tma_load(source, [cta.b, at, cta.kv_head, 0], done, ring.tiles.index(step % STAGES))


@gluon.jit
def _acquire(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)
    return _tile(ring, step % STAGES)


@gluon.jit
def _release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(step % STAGES))


@gluon.jit
def _tile(ring: Ring, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.tiles.index(stage).reshape([ring.tiles.shape[2], ring.tiles.shape[4]])
