"""How the persistent CTAs of `staged` share the tiles, so that all of them finish together (stream-K).

Each CTA first takes whole tiles in turn. The remaining tiles are laid end to end, and cut along k into one range for
each CTA. The CTA that holds the end of a tile adds the partial sums of the CTAs before it, always in the same order.

A CTA goes through its range backwards, so it hands its partial sum over before it waits for any. It waits only for CTAs
with lower numbers, which the GPU starts first. So the kernel cannot deadlock, even if it gets only some of the SMs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from lowbit.triton_kernels.formats.registers import stacked, unstacked
from lowbit.triton_kernels.interpreter import twin_of
from lowbit.triton_kernels.runtime.plan import Plan


class Partials(NamedTuple):
    """An accumulator for each CTA, and for each warp a flag that says its part is written. `arrange` clears those."""

    sums: tl.tensor
    ready: tl.tensor


class Schedule(NamedTuple):
    """k is cut in units of UNIT spans, and a tile's last unit takes the spans that are left over."""

    tiles: tl.tensor
    whole_turns: tl.tensor
    spans: tl.tensor
    UNIT: tl.constexpr


def whole_turns(tiles: int, ctas: int) -> int:
    """Leaves one to two tiles for each CTA where there are so many. Then no tile is cut more than once."""
    return max(tiles // ctas - 1, 0)


def workspace(plan: Plan, ctas: int, tokens: int, rows: int) -> Partials:
    return Partials(plan.empty([ctas * tokens * rows], "float32"), plan.empty([ctas * rows // 16], "int32"))


@triton.jit
def count_turns(schedule: Schedule) -> tl.tensor:
    cta, units = tl.program_id(0), schedule.spans // schedule.UNIT
    start, end = _first_unit(schedule, cta), _first_unit(schedule, cta + 1)
    whole = tl.minimum(schedule.whole_turns, tl.cdiv(schedule.tiles - cta, tl.num_programs(0)))
    return whole + tl.cdiv(end, units) - start // units


@triton.jit
def piece_at(schedule: Schedule, turn: tl.tensor, turns: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile of the CTA's turn, its first span and the end of its spans. After the last turn, the tile is `tiles`."""
    cta, ctas, units = tl.program_id(0), tl.num_programs(0), schedule.spans // schedule.UNIT
    start, end = _first_unit(schedule, cta), _first_unit(schedule, cta + 1)
    cut_tile, is_cut = start // units + turns - 1 - turn, (turn >= schedule.whole_turns) & (turn < turns)
    start, end = start - cut_tile * units, end - cut_tile * units
    tile = tl.where(is_cut, schedule.whole_turns * ctas + cut_tile, tl.minimum(cta + turn * ctas, schedule.tiles))
    return (
        tl.where(turn < turns, tile, schedule.tiles),
        tl.where(is_cut & (start > 0), start * schedule.UNIT, 0),
        tl.where(is_cut & (end < units), end * schedule.UNIT, schedule.spans),
    )


@triton.jit
def _first_unit(schedule: Schedule, cta: tl.tensor) -> tl.tensor:
    """Where a CTA's range starts, among the units of all the tiles that are cut."""
    ctas = tl.num_programs(0)
    units = tl.maximum(schedule.tiles - schedule.whole_turns * ctas, 0) * (schedule.spans // schedule.UNIT)
    return cta * (units // ctas) + tl.minimum(cta, units % ctas)


@triton.jit
def hand_over(partials: Partials, acc: tl.tuple, thread: tl.tensor) -> None:
    sums, ready = _slot(partials, tl.program_id(0), acc, thread)
    _store_sums(sums, acc)
    _release(ready)


@triton.jit
def add_earlier_spans(
    partials: Partials, acc: tl.tuple, thread: tl.tensor, schedule: Schedule, first_span: tl.tensor
) -> tl.tuple:
    """Adds what other CTAs have summed of this tile, before `first_span`."""
    other = tl.program_id(0)
    tile_start = _first_unit(schedule, other) - first_span // schedule.UNIT
    while _first_unit(schedule, other) > tile_start:
        other -= 1
        sums, ready = _slot(partials, other, acc, thread)
        acc = _acquire_and_add(sums, ready, acc)
    return acc


@triton.jit
def _slot(partials: Partials, cta: tl.tensor, acc: tl.tuple, thread: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A thread's groups of four registers lie 128 floats apart, so that a warp's accesses are contiguous."""
    warp = cta * (thread.shape[0] // 32) + thread // 32
    return partials.sums + warp * (32 * len(acc)) + thread % 32 * 4, partials.ready + warp


@triton.jit
def _store_sums(sums: tl.tensor, acc: tl.tuple) -> None:
    for FIRST in tl.static_range(0, len(acc), 4):
        tl.inline_asm_elementwise(
            f"st.global.cg.v4.f32 [$5 + {128 * FIRST}], {{$1, $2, $3, $4}};",
            "=r,f,f,f,f,l", acc[FIRST : FIRST + 4] + (sums.to(tl.int64),), tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@twin_of(_store_sums)
@triton.jit
def _plain_store_sums(sums: tl.tensor, acc: tl.tuple) -> None:
    for FIRST in tl.static_range(0, len(acc), 4):
        tl.store(sums + 32 * FIRST + tl.arange(0, 4)[None, None, :], stacked(acc[FIRST : FIRST + 4]))


@triton.jit
def _release(ready: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{.reg .pred p; bar.warp.sync -1; mov.u32 $0, %laneid; setp.eq.u32 p, $0, 0;"
        "@p st.release.gpu.global.b32 [$1], 1;}",
        "=&r,l", [ready], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@twin_of(_release)
@triton.jit
def _plain_release(ready: tl.tensor) -> None:
    tl.store(ready, tl.load(ready) + 1)  # a flag that was not cleared then fails the reader's check


@triton.jit
def _acquire_and_add(sums: tl.tensor, ready: tl.tensor, acc: tl.tuple) -> tl.tuple:
    tl.inline_asm_elementwise(
        "{.reg .pred p; WAIT: ld.acquire.gpu.global.b32 $0, [$1]; setp.eq.u32 p, $0, 0; @p bra WAIT;"
        "bar.warp.sync -1;}",
        "=&r,l", [ready], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    added: tl.tuple = ()
    for FIRST in tl.static_range(0, len(acc), 4):
        four = tl.inline_asm_elementwise(
            f"ld.global.cg.v4.f32 {{$0, $1, $2, $3}}, [$4 + {128 * FIRST}];",
            "=f,=f,=f,=f,l", [sums], (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=False, pack=1,
        )  # fmt: skip
        for INDEX in tl.static_range(4):
            added += (acc[FIRST + INDEX] + four[INDEX],)
    return added


@twin_of(_acquire_and_add)
@triton.jit
def _plain_acquire_and_add(sums: tl.tensor, ready: tl.tensor, acc: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for FIRST in tl.static_range(0, len(acc), 4):
        four = tl.load(sums + 32 * FIRST + tl.arange(0, 4)[None, None, :], tl.load(ready) == 1, float("nan"))
        added += unstacked(stacked(acc[FIRST : FIRST + 4]) + four)
    return added
