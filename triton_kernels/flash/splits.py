"""Split-KV decoding. With few rows, several programs share each row's keys, and a second kernel merges them."""

import torch
import triton
import triton.language as tl

from lowbit.arrays import cdiv
from lowbit.triton_kernels.flash.plan import Tiles
from lowbit.triton_kernels.intrinsics import INF, wait_for_previous_kernel
from lowbit.triton_kernels.launch import Card, launch
from lowbit.triton_kernels.merge_attention import share_of, store_results, weight_of

MOST_SPLITS = 64
LEAST_KEYS_PER_SPLIT = 256
MERGE_WIDTH = 64


def count_splits(gpu: Card, tiles: Tiles, programs: int, kv_len: int) -> int:
    """As many as fill the GPU once. A processor holds two portable programs with narrow heads, or one other."""
    room = gpu.processors * (2 if max(tiles.k_width, tiles.v_width) <= 128 and not tiles.specialised else 1)
    return max(1, min(room // programs, kv_len // LEAST_KEYS_PER_SPLIT, MOST_SPLITS))


def new_scratch(like: torch.Tensor, slots: int, v_dim: int) -> torch.Tensor:
    """One allocation for a partial with a slot for each row and split. `scratch_fields` takes it apart."""
    return like.new_empty(slots * (v_dim + 2), dtype=torch.float32)


@triton.jit
def scratch_fields(scratch: tl.tensor, slots: tl.tensor, V_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return scratch, scratch + slots * V_DIM, scratch + slots * (V_DIM + 1)


def merge_splits(
    device: torch.device, scratch: torch.Tensor, results: tuple[torch.Tensor, ...], rows: int, splits: int, v_dim: int
) -> None:
    grid = rows, max(1, cdiv(v_dim, MERGE_WIDTH))
    launch(_merge_splits, grid, device, scratch, results, splits, V_DIM=v_dim, SPLITS=MOST_SPLITS, WIDTH=MERGE_WIDTH)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    scratch: tl.tensor,
    results: tl.tuple,
    splits: tl.tensor,
    V_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    outs, max_logits, exp_sums = scratch_fields(scratch, tl.num_programs(0) * splits, V_DIM)
    split, channel = tl.arange(0, SPLITS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    slot, live = tl.program_id(0) * splits + split, split < splits
    wait_for_previous_kernel(PDL)

    parts = tl.load(outs + slot[:, None] * V_DIM + channel, live[:, None] & (channel < V_DIM), 0.0)
    top = tl.max(tl.load(max_logits + slot, live, -INF), 0, keep_dims=True)
    weights = weight_of(max_logits + slot, exp_sums + slot, live, top)
    total = tl.sum(weights, 0, keep_dims=True)
    out = tl.sum(share_of(weights, total)[:, None] * parts, 0, keep_dims=True)
    row = tl.program_id(0) + tl.arange(0, 1)
    store_results(results, row, row < tl.num_programs(0), channel, out, top, total, V_DIM)
