"""Chooses the attention kernel's tiles. None depends on the number of keys, so a growing cache compiles nothing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import triton.language as tl

from lowbit.caches import on_clear
from lowbit.triton_kernels.ptx.intrinsics import next_power_of_2
from lowbit.triton_kernels.runtime.plan import Card
from lowbit.triton_kernels.tuning import tiles_for

T = TypeVar("T")

FEW_ROWS = 16  # for each KV head
MANY_ROWS = 4096  # in a whole call
# ptxas 12.8 miscompiles a wgmma loop whose K tiles are 64 channels wide and whose V tiles are 32.
MIN_WIDTH = 64
# The warp-specialised kernel is written for two consumer warpgroups, with 64 rows each.
SPECIALISED = {"rows": 128, "warps": 4, "stages": 2, "specialised": True}


class Tiles(NamedTuple):
    """A row is one head of one query. A CTA takes `rows` of them, and loops over the keys `keys` at a time.

    `k_width` channels go into one q·k product, and a wider head takes several. One CTA computes `v_width` channels of
    the output, and a wider head takes several CTAs. `specialised` says which kernel the tiles are for.
    """

    rows: int
    keys: int
    k_width: int
    v_width: int
    warps: int
    stages: int
    specialised: bool = False

    def shared_memory(self, element_size: int) -> int:
        """An upper bound: the queries, K and V for each pipeline stage, and the portable kernel's probabilities."""
        pipeline = self.stages * self.keys * (self.k_width + self.v_width)
        if self.specialised:  # V has a stage more, in which it is checked
            return element_size * (self.rows * self.k_width + pipeline + self.keys * self.v_width) + 2048
        return element_size * (self.rows * (self.k_width + self.keys) + pipeline) + 4096


@dataclass(frozen=True, eq=False)
class Config:
    """The kernel's compile-time constants.

    Attributes:
        transform: What is applied to q·k before the softmax: "none", "scale", "tanh" or "fast tanh".
        float32: Whether the products keep float32's precision. Otherwise q, k and v share a 16-bit type.
        tma: Whether K and V arrive through the tensor memory accelerator, as descriptors and not as pointers.
        reads_masked_keys: Whether a tile can hold a key that is masked for one of its rows.
        split: Whether each row's keys are split over several CTAs.
    """

    rows: tl.constexpr
    keys: tl.constexpr
    k_width: tl.constexpr
    v_width: tl.constexpr
    dim: tl.constexpr
    v_dim: tl.constexpr
    kv_heads: tl.constexpr
    group: tl.constexpr
    transform: tl.constexpr
    float32: tl.constexpr
    tma: tl.constexpr
    reads_masked_keys: tl.constexpr
    split: tl.constexpr


@functools.cache
def make_config(kind: Callable[..., T], *fields: object) -> T:
    """Equal fields give the same object, so that the kernel cache can hash it by identity."""
    return kind(*map(tl.constexpr, fields))


def needs_float32(q_dtype: str, kv_dtype: str) -> bool:
    """Rounding k and v to another 16-bit type could overflow, so mixed types are multiplied as float32 too."""
    return q_dtype == "float32" or q_dtype != kv_dtype


@functools.cache
def choose_tiles(
    gpu: Card,
    few_rows: bool,
    q_dtype: str,
    kv_dtype: str,
    dim: int,
    v_dim: int,
    may_specialise: bool = False,
) -> Tiles:
    """A row of the tuning table, shrunk until it fits the card's shared memory."""
    k_width, v_width = (max(MIN_WIDTH, next_power_of_2(size)) for size in (dim, v_dim))
    widest, float32 = max(k_width, v_width), needs_float32(q_dtype, kv_dtype)
    fields: dict[str, Any] = {"rows": FEW_ROWS}
    if float32 and not few_rows:
        name, k_width, v_width = "prefill, float32", 32, 64
    elif float32 and (kv_dtype == "float32" or widest > 256):
        name, k_width, v_width = "decode, float32", 64, min(v_width, 128)
    elif float32:
        name = "decode, mixed types"
    elif few_rows:
        name = "decode, width 256" if widest <= 256 else "decode, wider"
    elif gpu.capability != 90:  # without wgmma the queries stay in registers, which leaves room for fewer keys
        name = "prefill without wgmma, width 128" if widest <= 128 else "prefill without wgmma, wider"
        k_width, v_width = min(k_width, 256), min(v_width, 256)
    elif widest > 256:
        name = "prefill, wider"
    elif may_specialise:
        name = f"specialised, width {widest}"
        fields |= SPECIALISED
    else:
        name = f"prefill, width {max(widest, 128)}"

    fields |= tiles_for(gpu.capability)[name]
    tiles = Tiles(k_width=k_width, v_width=v_width, **fields)
    while tiles.shared_memory(4 if float32 else 2) > gpu.shared_memory and tiles.keys > 16:
        tiles = tiles._replace(stages=2) if tiles.stages > 2 else tiles._replace(keys=tiles.keys // 2)
    return tiles


on_clear(choose_tiles.cache_clear)
