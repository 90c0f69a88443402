"""A kernel that reports how it was launched. Ignoring `cluster` or `extra_shared` would corrupt results."""

import triton
import triton.language as tl

from lowbit.triton_kernels.runtime.buffer import Buffer
from lowbit.triton_kernels.runtime.plan import Plan

CLUSTERS, EXTRA_SHARED = 2, 64 * 1024


def add_probe(plan: Plan, report: Buffer) -> list[int]:
    """Gives what the int32 `report` of three elements must hold afterwards."""
    cluster = 3 if plan.gpu.capability >= 90 else 1
    plan.launch(launch_probe, (CLUSTERS,), report, CLUSTERED=cluster > 1, cluster=cluster, extra_shared=EXTRA_SHARED)
    return [CLUSTERS * cluster, cluster, EXTRA_SHARED]


@triton.jit
def launch_probe(report: tl.tensor, CLUSTERED: tl.constexpr) -> None:
    tl.store(report, tl.num_programs(0))
    tl.store(report + 1, _special_register("cluster_nctarank") if CLUSTERED else 1)
    tl.store(report + 2, _special_register("dynamic_smem_size"))


@triton.jit
def _special_register(NAME: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(f"mov.u32 $0, %{NAME};", "=r", [], tl.int32, is_pure=True, pack=1)
