"""Estimates, in microseconds, of the kernels that compete for more than 16 rows on Hopper.

The coefficients were fitted to timings of Q4_K and Q8_0 on an H100, with an RMS error of 9%. They only have to rank:
over those 145 products, the choice was on average 1% slower than the best.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lowbit.arrays import cdiv
from lowbit.triton_kernels.matmul import clustered, staged
from lowbit.triton_kernels.matmul.occupancy import ctas_per_sm, most_ctas_per_sm
from lowbit.triton_kernels.ptx.cluster import MAX_SUMS
from lowbit.triton_kernels.runtime.plan import Card

# In stream-K each CTA is at a different span of x. The other shapes read so much of x that L2 then limits them.
STREAMED_SHAPES = ((64, 64), (128, 128), (160, 128), (192, 128), (256, 128))


class Product(NamedTuple):
    """`pitch` is the bytes of a staged span, and `decoding` what a weight costs beside one of Q4_K."""

    gpu: Card
    m: int
    n: int
    k: int
    pitch: int
    decoding: float


class Estimate(NamedTuple):
    time: float
    kernel: str
    tokens: int
    rows: int = 0
    splits: int = 1
    streams: bool = False


def estimates(product: Product) -> Iterator[Estimate]:
    yield from _clustered(product)
    yield from _staged(product)
    yield Estimate(5.3 + product.n * product.k / 2**20 * (1.13 + 2.43 * product.m / 1024), "slabs", product.m)


def _clustered(product: Product) -> Iterator[Estimate]:
    gpu, m, n, k, pitch, decoding = product
    for tokens in clustered.TOKENS[1:]:
        work = clustered.division_for(gpu, cdiv(m, tokens), n, k, tokens, pitch).work
        yield Estimate(1.5 + work * (0.32 * decoding + 0.65 * tokens / 64), "clustered", tokens)


def _staged(product: Product) -> Iterator[Estimate]:
    """The time of `arrange`, and then of the busiest SM."""
    gpu, m, n, k, pitch, decoding = product
    arranging, spans = 2.5 + 0.87 * m * k / 2**20, cdiv(k, 256)
    for tokens, rows in staged.SHAPES:
        tile = staged.tile_for(gpu.capability, tokens, rows)
        resident = ctas_per_sm(rows // 16, tile["registers"], staged.shared_bytes(tile, tokens, rows, pitch))
        if not resident:
            continue
        tiles, slots = cdiv(n, rows) * cdiv(m, tokens), resident * gpu.sms
        sums = rows * tokens / 64**2
        per_span = 0.42 * decoding * rows / 64 + 0.16 * sums

        for splits in range(1, min(spans, MAX_SUMS, max(1, slots // tiles)) + 1):
            ctas = most_ctas_per_sm(tiles, splits, gpu.sms)
            loop = cdiv(spans, splits) * (ctas * per_span + 0.35 * cdiv(ctas, resident))
            epilogue = 0.33 * ctas * sums + (0.87 + 0.44 * ctas * sums if splits > 1 else 0)
            yield Estimate(arranging + loop + epilogue, "staged", tokens, rows, splits)

        units, cuts = spans // staged.reach(tile), cdiv(slots, tiles)
        if (tokens, rows) in STREAMED_SHAPES and cuts <= min(units, MAX_SUMS):
            loop = cdiv(tiles * units, slots) * spans / units * (resident * per_span + 0.45)
            epilogue = 0.5 + resident * sums * (0.1 + 0.33 * cdiv(tiles, slots) + 0.35 * cuts)
            yield Estimate(arranging + loop + epilogue, "staged", tokens, rows, streams=True)
