"""How the warps of `attention_specialised` hand data to each other: ring buffers in shared memory, in Gluon."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lowbit.triton_kernels.flash.rows import Work

JOB_STAGES = gl.constexpr(4)
JOB_FIELDS = gl.constexpr(9)
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """The n-th entry uses stage `n % stages`. A stage has an mbarrier for being full, and one for being released."""

    entries: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


class Keys(NamedTuple):
    """A job reads `count` tiles from key `start` on. All its rows see the keys `common_first` to `common_last`.

    A count of 0 means that no job is left.
    """

    start: gl.tensor
    stop: gl.tensor
    count: gl.tensor
    common_first: gl.tensor
    common_last: gl.tensor


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def new_tile_ring(source: gl.tensor, STAGES: gl.constexpr) -> Ring:
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES] + source.block_shape, source.layout)
    return Ring(tiles, new_barriers(STAGES, 1), new_barriers(STAGES, 2))


@gluon.jit
def new_job_ring() -> Ring:
    fields = gl.allocate_shared_memory(gl.int32, [JOB_STAGES * JOB_FIELDS, 1], UNSWIZZLED)
    return Ring(fields, new_barriers(JOB_STAGES, 1), new_barriers(JOB_STAGES, 2))


@gluon.jit
def stage(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index((n.to(gl.uint32) % stages.shape[0]).to(gl.int32))


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, n: gl.tensor, enabled: gl.tensor = True) -> None:
    """Until the barrier of the n-th entry has completed."""
    mbarrier.wait(stage(barriers, n), (n.to(gl.uint32) // barriers.shape[0] & 1).to(gl.int32), enabled)


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, n: gl.tensor, enabled: gl.tensor = True) -> None:
    mbarrier.arrive(stage(barriers, n), pred=enabled)


@gluon.jit
def wait_until_free(ring: Ring, n: gl.tensor) -> None:
    """Until both consumers have released the entry before the n-th in its stage. A new mbarrier passes this at once."""
    wait(ring.free, n + ring.free.shape[0])


@gluon.jit
def write_job(jobs: Ring, n: gl.tensor, cta: Work, keys: Keys) -> None:
    fields = (cta.b, cta.kv_head, cta.split, cta.first_row) + keys
    for i in gl.static_range(JOB_FIELDS):
        _field(jobs, n, i).store(gl.full((1,), fields[i], gl.int32, _every_thread(gl.num_warps())))
    arrive(jobs.full, n)


@gluon.jit
def read_job(jobs: Ring, n: gl.tensor, sizes: gl.tuple) -> tuple[Work, Keys]:
    fields: gl.tuple = ()
    for i in gl.static_range(JOB_FIELDS):
        fields += (_field(jobs, n, i).load(_every_thread(gl.num_warps())).item(),)
    return Work(*unhoisted(sizes), *fields[:4]), Keys(*fields[4:])


@gluon.jit
def take_job(jobs: Ring, n: gl.tensor, sizes: gl.tuple) -> tuple[Work, Keys]:
    wait(jobs.full, n)
    return read_job(jobs, n, sizes)


@gluon.jit
def unhoisted(arguments: gl.tuple) -> gl.tuple:
    """Keeps what is computed from these at its place. LLVM would hoist it above the warps' roles, where it spills."""
    copies: gl.tuple = ()
    for i in gl.static_range(len(arguments)):
        if arguments[i].dtype == gl.int32:
            copies += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [arguments[i]], gl.int32, False, 1),)
        else:
            copies += (arguments[i],)
    return copies


@gluon.jit
def _field(jobs: Ring, n: gl.tensor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    return jobs.entries.index((n & JOB_STAGES - 1) * JOB_FIELDS + INDEX)


@gluon.constexpr_function
def _every_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
