"""How many programs a Hopper processor holds at once."""

from lowbit.arrays import cdiv

REGISTERS_PER_PROCESSOR = 65536
SHARED_PER_PROCESSOR = 228 * 1024
OVERHEAD = 2048  # a program's shared memory for the driver and for Triton


def resident(warps: int, registers: int, shared: int) -> int:
    return min(REGISTERS_PER_PROCESSOR // (32 * warps * registers), SHARED_PER_PROCESSOR // (shared + OVERHEAD))


def padded(shared: int, share: int) -> int:
    """So that no more than `share` programs fit a processor. They start early, and would crowd those that are free."""
    too_much = SHARED_PER_PROCESSOR // (share + 1) - OVERHEAD + 128
    return shared + max(0, cdiv(too_much - shared, 1024)) * 1024
