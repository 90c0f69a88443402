"""Which matmul kernel runs a call, and with what tile. The thresholds were measured on an H100."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lowbit.arrays import cdiv
from lowbit.formats import BlockFormat, Int, Table
from lowbit.tensor import QuantizedTensor
from lowbit.triton_kernels.formats import staged_decoder
from lowbit.triton_kernels.formats.staging import can_stage
from lowbit.triton_kernels.matmul import clustered, costs, cuda_cores, few_rows, fp8, slabs, staged, tiled
from lowbit.triton_kernels.matmul.occupancy import ctas_per_sm
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2
from lowbit.triton_kernels.runtime.plan import Plan

MAX_FUSED_ROWS, MAX_FUSED_FLOAT32_ROWS = 128, 64  # of `tiled` and `cuda_cores`
MANY_WAVES = 2**16  # rows of w, as in a vocabulary, that fill the GPU many times over with CTAs of one warp


# Up to so many slots for the average expert, tiles of so many tokens. Each leaves room for an expert that is busier.
EXPERT_TILES = ((5, "clustered", 8), (12, "clustered", 16), (28, "staged", 32), (384, "staged", 128))


class Choice(NamedTuple):
    """`multiply(plan, x, w, out)` adds the kernel's steps. For `expert_linear` it also takes `routing=`."""

    kernel: str
    multiply: Callable[..., None]
    tokens: int  # rows of x in a tile

    @property
    def runs_beside_others(self) -> bool:
        """Whether `multiply` takes `follows=` and `leads=`: see `wait_for_x`."""
        return self.kernel in ("cuda_cores", "few_rows", "clustered")


FP8 = Choice("fp8", fp8.multiply, fp8.TOKENS)


class FewRowsRange(NamedTuple):
    min_weights: int
    min_weights_batch_2_to_4: int
    max_batch: int


# Where `few_rows` is the fastest on Hopper, by the bits in a code. It starts more slowly than the others, and only
# makes up for that in formats whose sub-scales are split over bit fields.
FEW_ROWS_ON_HOPPER = {
    3: FewRowsRange(3 * 2**23, 3 * 2**23, 2),
    4: FewRowsRange(2**24, 2**22, 4),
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
        usable = {plan.overrides.kernel}
    elif "few_rows" in usable and _few_rows_is_fastest(plan, w, m, weights):
        usable = {"few_rows"}
    elif m == 1:
        usable = {"cuda_cores"}

    if "clustered" in usable and m <= 16:
        return _clustered(8 if m <= 8 else 16)
    if usable & {"clustered", "staged"}:
        product = costs.Product(plan.gpu, m, max(1, weights // k), k, staged_decoder(w, 256).pitch.value, _decoding(w))
        estimates = (each for each in costs.estimates(product) if each.kernel in usable)
        _, kernel, tokens, rows, splits, streams = min(estimates)
        if kernel != "slabs":
            return _clustered(tokens) if kernel == "clustered" else _staged(tokens, rows, splits, streams)
        usable = {"slabs"}
    if usable == {"slabs"} or ("slabs" in usable and m > (MAX_FUSED_FLOAT32_ROWS if float32 else MAX_FUSED_ROWS)):
        return Choice("slabs", slabs.multiply, m)
    if "tiled" in usable:
        return _tiled(m)
    if "few_rows" in usable:
        return Choice("few_rows", few_rows.multiply, m)
    # Overlap with neighbouring kernels pays while launch latency dominates. A larger matrix can lose 9% by it.
    return _cuda_cores(w, 1 if m == 1 or k == 0 else cuda_cores.MAX_TOKENS, overlap=joint or weights < 2**21)


def for_experts(plan: Plan, w: QuantizedTensor, slots: int, float32: bool) -> Choice:
    n_experts, _, k = w.shape
    usable, forced = _usable(plan, w, float32), plan.overrides.kernel
    # Sorting the slots by expert pays once several share one.
    if k == 0 or n_experts == 0 or (slots <= max(8, n_experts) and forced not in usable):
        return _cuda_cores(w, 1)
    usable, rows = {forced} if forced in usable else usable, cdiv(slots, n_experts)
    for most, kernel, tokens in EXPERT_TILES:
        if kernel in usable and rows <= most and _fits(plan, w, kernel, tokens):
            return _clustered(tokens) if kernel == "clustered" else _staged(tokens, staged.EXPERT_ROWS)
    for tokens in (256, 32):
        if "staged" in usable and _fits(plan, w, "staged", tokens):
            return _staged(tokens, staged.EXPERT_ROWS)
    if "clustered" in usable:
        return _clustered(16)
    return _tiled(rows) if "tiled" in usable else _cuda_cores(w, cuda_cores.MAX_TOKENS)


def _usable(plan: Plan, w: QuantizedTensor, float32: bool) -> set[str]:
    """The kernels that can run any number of rows against `w`, with or without routing."""
    if float32 or w.shape[-1] == 0:
        return {"cuda_cores"}
    return {"cuda_cores", "tiled", *(("clustered", "staged") if can_stage(plan, w) else ())}


def _fits(plan: Plan, w: QuantizedTensor, kernel: str, tokens: int) -> bool:
    """Whether shared memory holds the experts' tile, which it may not with more than 8 bits to a weight."""
    if kernel != "staged":
        return True
    tile = staged.tile_for(plan.gpu.capability, tokens, staged.EXPERT_ROWS, experts=True)
    shared = staged.shared_bytes(tile, tokens, staged.EXPERT_ROWS, staged_decoder(w, 256).pitch.value)
    return ctas_per_sm(staged.EXPERT_ROWS // 16, tile["registers"], shared) > 0


def _few_rows_is_fastest(plan: Plan, w: QuantizedTensor, m: int, weights: int) -> bool:
    if not can_stage(plan, w):
        return m > 1
    limits = FEW_ROWS_ON_HOPPER.get(w.declaration.values.width)
    if limits is None or not _has_split_sub_scales(w.declaration):
        return False
    return m <= limits.max_batch and weights >= (limits.min_weights_batch_2_to_4 if 2 <= m <= 4 else limits.min_weights)


def _decoding(w: QuantizedTensor) -> float:
    """What a weight costs beside one of Q4_K: more if it has more bits, or is looked up by a shuffle or in memory."""
    values, F = w.declaration.values, staged_decoder(w, 256)
    if isinstance(values, Table) and not F.small_codes.value:
        return 1.4 if values.table.size <= 32 else 4
    return max(1, 0.5 + F.span_bytes.value / 288)


def _has_split_sub_scales(format: BlockFormat) -> bool:
    return format.sub_scale is not None and len(format.sub_scale.pieces) > 1


def _cuda_cores(w: QuantizedTensor, tokens: int, overlap: bool = False) -> Choice:
    (n, k), values = w.shape[-2:], w.declaration.values
    if k > 1024 and tokens == 1 and isinstance(values, Int) and values.width == 8:
        tile = "cuda_cores, tokens 1, long k, 8-bit codes"
    else:
        tile = f"cuda_cores, tokens {tokens}, {'long' if k > 1024 and n < MANY_WAVES else 'short'} k"
    return Choice("cuda_cores", partial(cuda_cores.multiply, tokens=tokens, tile_name=tile, overlap=overlap), tokens)


def _clustered(tokens: int) -> Choice:
    return Choice("clustered", partial(clustered.multiply, tokens=tokens), tokens)


def _staged(tokens: int, rows: int, splits: int = 1, streams: bool = False) -> Choice:
    return Choice("staged", partial(staged.multiply, tokens=tokens, rows=rows, splits=splits, streams=streams), tokens)


def _tiled(rows: int) -> Choice:
    tokens = max(16, min(next_power_of_2(rows), tiled.MAX_TOKENS))
    return Choice("tiled", partial(tiled.multiply, tokens=tokens), tokens)
