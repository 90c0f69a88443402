"""All that lies between the Q, K and V projections and attention, in one launch."""

import triton
import triton.language as tl

from lowbit import ops
from lowbit.arrays import cdiv
from lowbit.triton_kernels.ptx.intrinsics import pass_launch_on
from lowbit.triton_kernels.rmsnorm_rope import norm_and_rotate
from lowbit.triton_kernels.rotary import head_tile, load_angles, load_channels, store_channels
from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan


@ops.rope_into_cache.implement("triton")
def rope_into_cache(
    plan: Plan,
    out: Buffer,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    keys: Buffer,
    values: Buffer,
    slots: Buffer,
    positions: Buffer,
    frequencies: Buffer,
    q_weight: Buffer | None,
    k_weight: Buffer | None,
    eps: float,
    weight_offset: float,
    scale: float,
) -> None:
    (batch, seq, heads, dim), kv_heads = q.shape, k.shape[2]
    tile_heads, warps = head_tile(batch * seq, max(1, min(heads, kv_heads)), dim)
    tiles = cdiv(heads, tile_heads) + cdiv(kv_heads, tile_heads)
    plan.launch(
        rope_and_write_cache, (batch * seq * tiles if dim else 0,),
        *((x, x.strides) for x in (q, k, v, out, keys, values)),
        *(weight and plan.contiguous(weight) for weight in (q_weight, k_weight)), plan.contiguous(frequencies),
        slots, *slots.broadcast_strides(), positions, *positions.broadcast_strides(), seq, keys.shape[1],
        eps, weight_offset, scale,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, PAIRS=frequencies.size, TILE_HEADS=tile_heads, num_warps=warps,
    )  # fmt: skip


_VARYING = [f"{table}{part}" for table in ("slots", "positions") for part in ("", "_batch_stride", "_stride")]


@triton.jit(do_not_specialize=[*_VARYING, "seq", "capacity"])
def rope_and_write_cache(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    q_weight: tl.tensor | None,
    k_weight: tl.tensor | None,
    frequencies: tl.tensor,
    slots: tl.tensor,
    slots_batch_stride: tl.tensor,
    slots_stride: tl.tensor,
    positions: tl.tensor,
    positions_batch_stride: tl.tensor,
    positions_stride: tl.tensor,
    seq: tl.tensor,
    capacity: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A CTA takes a tile of one token's Q heads, or of its K and V heads. Each tensor comes with its strides."""
    Q_TILES: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    TILES: tl.constexpr = Q_TILES + (KV_HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    b, s = (token // seq).to(tl.int64), (token % seq).to(tl.int64)
    head = (tl.where(tile < Q_TILES, tile, tile - Q_TILES) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]).to(
        tl.int64
    )
    pass_launch_on(PDL)
    angle = load_angles(positions + b * positions_batch_stride + s * positions_stride, frequencies, 1, PAIRS)
    numbers = eps, weight_offset, scale
    if tile < Q_TILES:
        valid = head < HEADS
        norm_and_rotate(_at(q, b, s, head), _at(out, b, s, head), valid, q_weight, 1, angle, numbers, DIM, PAIRS)
    else:
        slot = tl.load(slots + b * slots_batch_stride + s * slots_stride).to(tl.int64)
        valid = (head < KV_HEADS) & (slot >= 0) & (slot < capacity)
        source, target = _at(v, b, s, head), _at(values, b, slot, head)
        value = load_channels(source[0], source[1], valid, 0, DIM)
        norm_and_rotate(_at(k, b, s, head), _at(keys, b, slot, head), valid, k_weight, 1, angle, numbers, DIM, PAIRS)
        store_channels(target[0], value, valid, 0, DIM, target[1])


@triton.jit
def _at(tensor: tl.tuple, b: tl.tensor, s: tl.tensor, head: tl.tensor) -> tl.tuple:
    """A column of heads, and the stride of their channels."""
    pointer, strides = tensor
    return pointer + b * strides[0] + s * strides[1] + head * strides[2], strides[3]
