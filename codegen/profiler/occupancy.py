"""How many warps of a kernel fit on a multiprocessor."""

from tir.ir.stmt import THREAD_GROUPS
from tir.targets.target import Target

WARP = THREAD_GROUPS["warp"]
REGISTERS = 65536  # of a multiprocessor
SCHEDULERS = 4  # of a multiprocessor; each has a part of the registers, for its own warps
REGISTER_UNIT = 256  # a warp's registers are a multiple of this
SHARED_UNIT = 128  # and a block's bytes of shared memory of this
SYSTEM_SHARED_BYTES = 1024  # what CUDA keeps for itself in each block


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> float:
    """The resident warps over the most that there can be, for blocks that need so much."""
    warps, most_warps = _rounded_up(threads, WARP) // WARP, target.resident_threads // WARP
    warp_registers = _rounded_up(max(registers, 1) * WARP, REGISTER_UNIT)
    by_registers = REGISTERS // SCHEDULERS // warp_registers * SCHEDULERS // warps
    block_bytes = _rounded_up(shared_bytes + SYSTEM_SHARED_BYTES, SHARED_UNIT)
    by_shared_memory = (target.shared_bytes + SYSTEM_SHARED_BYTES) // block_bytes
    blocks = min(target.resident_blocks, most_warps // warps, by_registers, by_shared_memory)
    return blocks * warps / most_warps


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit
