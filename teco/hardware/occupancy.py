"""How many programs of a kernel fit on one SM at a time, and what stops more from fitting."""

from dataclasses import dataclass
from typing import Literal

from teco.hardware.gpus import RESERVED_SHARED_BYTES, Gpu
from teco.records.work import Resources

WARP_SIZE = 32
SCHEDULERS_PER_SM = 4  # each has its own quarter of the register file
REGISTERS_PER_SM = 65536
MAX_GRID_YZ = 65_535  # programs along a grid's second axis, and along its third
MAX_WARPS_PER_BLOCK = 32
_REGISTER_GRANULE = 256  # per warp
_SHARED_GRANULE = 128

Limiter = Literal["warps", "blocks", "registers", "shared_memory"]


@dataclass(frozen=True)
class Occupancy:
    programs_per_sm: int  # 0 when the kernel cannot launch
    warps_per_sm: int
    fraction: float  # of the SM's warp slots
    limiter: Limiter


def occupancy(gpu: Gpu, resources: Resources) -> Occupancy:
    warps = resources.num_warps
    warp_slots = gpu.max_threads_per_sm // WARP_SIZE
    limits: dict[Limiter, int] = {
        "warps": warp_slots // warps if warps <= MAX_WARPS_PER_BLOCK else 0,
        "blocks": gpu.max_blocks_per_sm,
        "registers": warps_by_registers(resources.registers) // warps,
        "shared_memory": (gpu.max_shared_per_block + RESERVED_SHARED_BYTES)
        // _round_up(resources.shared_bytes + RESERVED_SHARED_BYTES, _SHARED_GRANULE),
    }
    limiter = min(limits, key=limits.__getitem__)
    programs = limits[limiter]
    return Occupancy(programs, programs * warps, programs * warps / warp_slots, limiter)


def warps_by_registers(registers: int) -> int:
    """How many warps fit in an SM's register file, if each thread needs this many registers."""
    per_warp = _round_up(max(registers, 1) * WARP_SIZE, _REGISTER_GRANULE)
    return REGISTERS_PER_SM // SCHEDULERS_PER_SM // per_warp * SCHEDULERS_PER_SM


def _round_up(value: int, granule: int) -> int:
    return -(-value // granule) * granule
