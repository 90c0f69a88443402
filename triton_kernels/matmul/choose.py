"""Which matmul kernel runs a call, and with what tile. The thresholds were measured on an H100."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowbit.arrays import cdiv
from lowbit.formats import BlockFormat, Int, Table
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats.staging import can_stage
from lowbit.triton_kernels.matmul import clustered, cuda_cores, few_rows, slabs, staged, tiled
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2
from lowbit.triton_kernels.runtime.plan import Plan

MAX_FUSED_ROWS, MAX_FUSED_FLOAT32_ROWS = 128, 64
MANY_WAVES = 2**16  # rows of w, as in a vocabulary, that fill the GPU many times over with CTAs of one warp


class Choice(NamedTuple):
    """`multiply(plan, x, w, out)` adds the kernel's steps. For `expert_linear` it also takes `routing=`."""

    multiply: Callable[..., None]
    tokens: int  # rows of x in a tile
    runs_beside_others: bool = False  # `multiply` takes `follows=` and `leads=`: see `wait_for_x`


class FewRowsRange(NamedTuple):
    min_weights: int
    min_weights_batch_2_to_4: int
    max_batch: int


# Where `few_rows` is the fastest on Hopper, by the bits in a code. It starts more slowly than the others, and only
# makes up for that in formats whose sub-scales are split over bit fields.
FEW_ROWS_ON_HOPPER = {
    3: FewRowsRange(3 * 2**23, 3 * 2**23, 2),
    4: FewRowsRange(2**24, 2**22, 8),
    5: FewRowsRange(2**24, 2**22, 4),
}


def for_linear(plan: Plan, w: QuantizedTensor, m: int, float32: bool, has_bias: bool, joint: bool = False) -> Choice:
    """`joint` is for `joint_linear`, which is tuned to follow a short kernel, as it does in a model."""
    (n, k), usable = w.shape, _usable(plan, w, float32)
    weights = plan.overrides.weights or n * k
    # On some shapes cuBLAS rounds the product to 16 bits before it adds a bias, which is one rounding too many.
    if k and (float32 or not has_bias):
        usable.add("slabs")
    if "tiled" in usable and m <= few_rows.max_tokens(w):
        usable.add("few_rows")

    if plan.overrides.kernel in usable:
        kernel = plan.overrides.kernel
    elif "few_rows" in usable and _few_rows_is_fastest(plan, w, m, weights):
        kernel = "few_rows"
    elif "slabs" in usable and m > (MAX_FUSED_FLOAT32_ROWS if float32 else _max_fused_rows(plan, w, weights)):
        kernel = "slabs"
    else:
        kernel = "cuda_cores" if m == 1 else _tile_kernel(usable, m)

    if kernel in ("few_rows", "slabs"):
        return Choice(few_rows.multiply, m, True) if kernel == "few_rows" else Choice(slabs.multiply, m)
    if kernel == "cuda_cores":
        # Overlap with neighbouring kernels pays while launch latency dominates. A larger matrix can lose 9% by it.
        return _cuda_cores(w, 1 if m == 1 or k == 0 else cuda_cores.MAX_TOKENS, overlap=joint or weights < 2**21)
    if kernel == "staged":  # a small product takes narrow tiles, since a few wide ones would leave most SMs idle
        m = min(m, 32 if m * weights < 2**29 else 64 if m * weights < 2**31 else 128)
    return _tensor_cores(kernel, m, min_tokens=8 if kernel == "clustered" else 16)


def for_experts(plan: Plan, w: QuantizedTensor, slots: int, float32: bool) -> Choice:
    n_experts, _, k = w.shape
    usable, forced = _usable(plan, w, float32), plan.overrides.kernel
    # Sorting the slots by expert pays once several share one.
    if k == 0 or n_experts == 0 or (slots <= max(8, n_experts) and forced not in usable):
        return _cuda_cores(w, 1)
    rows = cdiv(slots, n_experts)
    kernel = forced if forced in usable else _tile_kernel(usable, rows)
    return _cuda_cores(w, cuda_cores.MAX_TOKENS) if kernel == "cuda_cores" else _tensor_cores(kernel, rows, 16)


def _usable(plan: Plan, w: QuantizedTensor, float32: bool) -> set[str]:
    """The kernels that can run any number of rows against `w`, with or without routing."""
    if float32 or w.shape[-1] == 0:
        return {"cuda_cores"}
    return {"cuda_cores", "tiled", *(("clustered", "staged") if can_stage(plan, w) else ())}


def _tile_kernel(usable: set[str], rows: int) -> str:
    if "staged" in usable:
        return "clustered" if rows <= clustered.MAX_TOKENS else "staged"
    return "tiled" if "tiled" in usable else "cuda_cores"


def _few_rows_is_fastest(plan: Plan, w: QuantizedTensor, m: int, weights: int) -> bool:
    if not can_stage(plan, w):
        return m > 1
    limits = FEW_ROWS_ON_HOPPER.get(w.declaration.values.width)
    if limits is None or not _has_split_sub_scales(w.declaration):
        return False
    return m <= limits.max_batch and weights >= (limits.min_weights_batch_2_to_4 if 2 <= m <= 4 else limits.min_weights)


def _max_fused_rows(plan: Plan, w: QuantizedTensor, weights: int) -> int:
    """Past these rows of 16-bit x, decoding the weights once beats decoding them again for each tile of rows."""
    values = w.declaration.values
    loads_each_value = isinstance(values, Table) and values.table.size > 32
    if not can_stage(plan, w) or loads_each_value or weights < 2**23:
        return MAX_FUSED_ROWS
    is_cheap = _has_split_sub_scales(w.declaration) and w.declaration.block_bytes % 16 == 0  # few, wide loads
    return 512 if is_cheap and weights >= 2**24 else 256


def _has_split_sub_scales(format: BlockFormat) -> bool:
    return format.sub_scale is not None and len(format.sub_scale.pieces) > 1


def _cuda_cores(w: QuantizedTensor, tokens: int, overlap: bool = False) -> Choice:
    (n, k), values = w.shape[-2:], w.declaration.values
    if k > 1024 and tokens == 1 and isinstance(values, Int) and values.width == 8:
        tile = "cuda_cores, tokens 1, long k, 8-bit codes"
    else:
        tile = f"cuda_cores, tokens {tokens}, {'long' if k > 1024 and n < MANY_WAVES else 'short'} k"
    return Choice(partial(cuda_cores.multiply, tokens=tokens, tile_name=tile, overlap=overlap), tokens, True)


def _tensor_cores(kernel: str, rows: int, min_tokens: int) -> Choice:
    module = {"clustered": clustered, "staged": staged, "tiled": tiled}[kernel]
    tokens = max(32 if module is staged else min_tokens, min(next_power_of_2(rows), module.MAX_TOKENS))
    return Choice(partial(module.multiply, tokens=tokens), tokens, module is clustered)
