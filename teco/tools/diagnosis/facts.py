"""What the rules know about a call, whether ncu or the compiled code told them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from teco.hardware.occupancy import Occupancy

Source = Literal["ncu", "compiled code", "launch trace", "estimated from the compiled code"]
Unit = Literal["dram", "atomics", "l2", "l1", "tensor", "fp64", "fp32", "instructions"]

SATURATED = 0.8  # no unit stays much busier than this
SHORTEST_KERNEL_MS = 0.003  # about what a kernel that does nothing takes


@dataclass(frozen=True)
class Fact:
    share: float  # of what the fact is about, the part that is wasted or affected: 0 to 1
    text: str  # a clause whose subject is the kernel
    source: Source
    line: int = 0

    def __str__(self) -> str:
        return f"{self.text} ({self.source})"


@dataclass(frozen=True)
class Grid:
    programs: int
    warps: int  # of one program
    registers: int
    shared_bytes: int
    occupancy: Occupancy
    sm_count: int
    source: Source

    @property
    def slots(self) -> int:
        """How many programs the GPU holds at once."""
        return max(1, self.occupancy.programs_per_sm) * self.sm_count


@dataclass(frozen=True)
class Activity:
    """Shares of the kernel's time."""

    busy: Mapping[Unit, float]  # a unit that nothing is known of is absent
    waiting: float  # for memory
    source: Source

    def of(self, *units: Unit) -> float:
        return max(self.busy.get(unit, 0.0) for unit in units)

    @property
    def busiest(self) -> Unit:
        return max(self.busy, key=self.busy.__getitem__)

    def slack(self, *units: Unit) -> float:
        """How far the units (by default all) are from saturation. Unknown units have no slack."""
        known = [share for unit, share in self.busy.items() if not units or unit in units]
        return max(0.0, 1 - max(known, default=1.0) / SATURATED)


@dataclass(frozen=True)
class KernelFacts:
    """A fact is None when its source cannot tell, and has a share of 0 when the source rules it out."""

    name: str
    line: int
    ms: float  # comparable only with the other kernels of the same CallFacts
    grid: Grid | None
    activity: Activity
    spills: Fact | None = None  # of all memory traffic
    scatter: Fact | None = None  # of the sectors that accesses touch
    conflicts: Fact | None = None  # of the passes through L1 and shared memory
    atomics: Fact | None = None  # of the bytes of all accesses
    narrow: Fact | None = None  # of the bytes of all accesses
    serial_loop: Fact | None = None  # of the waits for memory
    small_programs: Fact | None = None  # of a worthwhile program's bytes, the part that these lack
    repeated_passes: Fact | None = None  # of the traffic from L2
    repeated_tiles: Fact | None = None  # of the traffic from L2
    dram_repeats: Fact | None = None  # of the traffic from DRAM
    fma_products: Fact | None = None  # of the flops
    tensor_dots: Fact | None = None  # of the flops
    upcast_dots: Fact | None = None  # of the tensor cores' rate
    needless_fp64: Fact | None = None  # of the flops


@dataclass(frozen=True)
class CallFacts:
    case: str  # empty for a report that comes without a workload
    kernels: tuple[KernelFacts, ...]
    operator_ms: tuple[float, ...]  # torch's own kernels
    times: Source  # of all those durations
    roofline: Fact | None = None  # the share of it that the call reaches
    detours: Fact | None = None  # the share of the call's time that data between its steps needs at least

    @property
    def durations(self) -> tuple[float, ...]:
        return (*(kernel.ms for kernel in self.kernels), *self.operator_ms)


_WORTHWHILE_PROGRAM_BYTES = 8192


def small_programs(size: float, text: str, source: Source, line: int = 0) -> Fact:
    return Fact(max(0.0, 1 - size / _WORTHWHILE_PROGRAM_BYTES), text, source, line)


def excess(actual: float, least: float) -> float:
    """The share of `actual` that is more than was needed."""
    return 1 - least / actual if actual > least else 0.0


def amount(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if size >= 0.9995 * scale:
            return f"{size / scale:.3g} {unit}"
    return f"{size:.0f} bytes"
