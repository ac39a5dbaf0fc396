"""Estimates the time of a launch from its work. docs/estimates.md explains the model and gives its error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from teco.hardware.calibration import Constants, CostModelError, calibrated_on, constants_for, held_out_errors
from teco.hardware.gpus import Gpu
from teco.hardware.occupancy import SCHEDULERS_PER_SM, WARP_SIZE, Occupancy, occupancy
from teco.records.work import KernelWork, Phase, Resources, TorchOp, WorkingSet

Limit = Literal[
    "issue", "fp32", "integer", "special", "fp64", "tensor", "l1_and_shared", "l2",
    "dram", "atomics", "latency", "dispatch", "launch",
]  # fmt: skip
_SM_UNITS: tuple[Limit, ...] = ("issue", "fp32", "integer", "special", "fp64", "tensor", "l1_and_shared", "l2")

_INTEGER_LANES, _SPECIAL_LANES = 64, 16  # per SM, on every architecture since Ampere
_WAVEFRONT_BYTES = 128
_L1_BEYOND_SHARED = 28 * 1024  # L1 and shared memory are one array, this much larger than shared memory can be


@dataclass(frozen=True)
class Estimate:
    """The cost model's result for one launch."""

    ms: float
    limits: dict[Limit, float]  # the ms that the launch would take if nothing else held it up
    occupancy: Occupancy
    waves: float  # programs over the number that the GPU holds at once
    dram_bytes: float
    spill_bytes: int  # per thread

    @property
    def bound(self) -> Limit:
        return max(self.limits, key=self.limits.__getitem__)


def call_overhead_ms(gpu: Gpu) -> float:
    """What do_bench reads for one call on top of its launches and operators."""
    return constants_for(gpu).call_us / 1e3


def model_error(gpu: Gpu) -> CostModelError:
    source = calibrated_on(gpu)
    return replace(held_out_errors()[source], borrowed=source != gpu.name)


def estimate_torch_op(gpu: Gpu, op: TorchOp, constants: Constants | None = None) -> float:
    """In ms. An operator that counts flops is a matrix product or a convolution of the vendor's library."""
    constants = constants or constants_for(gpu)
    tflops = {"float64": gpu.fp64_tflops, "float32": gpu.fp32_tflops}.get(op.dtype, gpu.tensor_tflops)
    if op.dtype == "float32" and "convolution" in op.name:  # cuDNN uses TF32 by default, unlike cuBLAS
        tflops = gpu.tensor_tflops / 2
    at_peak = max((op.bytes_read + op.bytes_written) / (gpu.bandwidth_gbps * 1e6), op.flops / (tflops * 1e9))
    return op.launches * constants.launch_us / 1e3 + at_peak / constants.torch_efficiency


def estimate_launch(gpu: Gpu, resources: Resources, work: KernelWork, constants: Constants | None = None) -> Estimate:
    """Programs run in waves. A wave lasts as long as its busiest unit, its slowest program, or DRAM needs."""
    constants = constants or constants_for(gpu)
    fit = occupancy(gpu, resources)
    spill_bytes = max(0, resources.spill_bytes - work.local_array_bytes)
    if not work.programs:
        return Estimate(0.0, {"launch": 0.0}, fit, 0.0, 0.0, spill_bytes)
    per_sm = math.ceil(work.programs / gpu.sm_count)
    resident = max(1, min(fit.programs_per_sm, per_sm))
    slots = resident * gpu.sm_count
    cycles_per_ms = gpu.clock_mhz * 1e3
    running, capacity = min(slots, work.programs), gpu.l2_bytes * constants.l2_usable
    spilled = spill_bytes * WARP_SIZE * resources.num_warps
    dram_bytes = _dram_bytes(work, running, capacity)
    dram_bytes += _spilled_to_dram(work, spilled, constants.spill_reloads, running, capacity, dram_bytes)
    dram_cycles = dram_bytes / (gpu.bandwidth_gbps * 1e6 * constants.dram_efficiency) * cycles_per_ms
    l2_bytes = work.programs * sum(phase.l2_bytes for phase in work.phases)
    misses = min(1.0, dram_bytes / l2_bytes) if l2_bytes else 1.0
    latency = constants.l2_latency + misses * (constants.dram_latency - constants.l2_latency)
    program = _ProgramCycles(gpu, constants, resources, resident, spilled, latency)
    for phase in work.phases:
        program.add(phase)

    def wave(programs: int) -> float:
        on_sm = program.together(math.ceil(programs / gpu.sm_count))
        return _smooth_max((on_sm, dram_cycles * programs / work.programs), constants.memory_overlap)

    full_waves, tail = divmod(work.programs, slots)
    cycles = full_waves * wave(slots) + (wave(tail) if tail else 0.0)
    limits: dict[Limit, float] = {unit: per_sm * busy for unit, busy in zip(_SM_UNITS, program.busy, strict=True)}
    limits["dram"] = dram_cycles
    limits["latency"] = math.ceil(work.programs / slots) * program.waiting
    limits["dispatch"] = work.programs * constants.dispatch_cycles
    # L2 has about one slice for each SM, and a slice does one atomic at a time.
    limits["atomics"] = max(work.atomic_depth, work.atomic_sectors / gpu.sm_count) * constants.atomic_cycles
    cycles = max(cycles, program.alone * work.imbalance, limits["tensor"] / gpu.tensor_boost)
    cycles = _smooth_max((cycles, limits["dispatch"], limits["atomics"]), constants.memory_overlap)
    limits_ms = {name: value / cycles_per_ms for name, value in limits.items()}
    limits_ms["launch"] = constants.launch_us / 1e3
    waves = work.programs / (max(1, fit.programs_per_sm) * gpu.sm_count)
    return Estimate(limits_ms["launch"] + cycles / cycles_per_ms, limits_ms, fit, waves, dram_bytes, spill_bytes)


class _ProgramCycles:
    """The cycles of an average program, summed over its phases."""

    def __init__(
        self,
        gpu: Gpu,
        constants: Constants,
        resources: Resources,
        resident: int,
        spilled: int,
        latency: float,
    ) -> None:
        self._gpu, self._constants, self._latency = gpu, constants, latency
        self._warps = resources.num_warps
        self._spilled = spilled  # bytes of the whole program
        l1_bytes = gpu.max_shared_per_block + _L1_BEYOND_SHARED - resident * resources.shared_bytes
        self._spill_misses = _overflow(resident * spilled, max(l1_bytes, 0))
        self.busy = [0.0] * len(_SM_UNITS)  # how long it keeps each unit of its SM busy
        self.alone = constants.program_cycles  # how long it takes on an otherwise idle SM
        self.waiting = constants.program_cycles  # the part of that in which it keeps nothing busy

    def add(self, phase: Phase) -> None:
        constants, code = self._constants, phase.instructions
        busy = self._busy(phase)
        self.busy = [total + more for total, more in zip(self.busy, busy, strict=True)]
        # Fewer than four warps leave some schedulers idle, with the arithmetic units that belong to them.
        idle_factor = max(1.0, SCHEDULERS_PER_SM / self._warps)
        *arithmetic, l1, l2 = busy
        lone_warp = code.total * constants.lone_warp_cycles
        working = _smooth_max((*(idle_factor * unit for unit in arithmetic), l1, lone_warp), constants.unit_overlap)
        stalls = code.chain_cycles * constants.chain_scale + code.barriers * constants.barrier_cycles
        computing = working + stalls
        if phase.prefetch:
            # A buffer is requested, arrives and is used before it can be requested again.
            refilling = (phase.trips * self._latency + l2 + computing) / phase.prefetch
            cycles = _smooth_max((computing, l2, refilling), constants.memory_overlap)
            cycles += phase.entries * self._latency
        else:
            cycles = computing + l2
        cycles += code.round_trips * self._latency
        self.alone += cycles
        self.waiting += max(0.0, cycles - working - l2)

    def together(self, programs: int) -> float:
        """Cycles for some programs on one SM: the first few hide each other's latency, and further ones queue."""
        overlap = self._constants.program_overlap
        each = _smooth_max(self.busy, self._constants.unit_overlap)
        queueing = each * math.pow(programs**overlap - 1, 1 / overlap)
        return _smooth_max((max(self.alone, each), queueing), overlap)

    def _busy(self, phase: Phase) -> tuple[float, ...]:
        """In the order of _SM_UNITS."""
        gpu, constants, code = self._gpu, self._constants, phase.instructions
        threads = WARP_SIZE * self._warps
        spilled = self._spilled * phase.trips * constants.spill_reloads
        mma_flops = (
            code.warp_mma_flops / constants.warp_mma_efficiency + code.group_mma_flops / constants.group_mma_efficiency
        )
        l1 = (phase.l1_wavefronts + spilled / _WAVEFRONT_BYTES) * constants.l1_wavefront_cycles
        # Spills are written through to L2, and come back from there when L1 cannot hold them.
        l2_bytes = phase.l2_bytes + spilled * (1 + self._spill_misses) / 2
        return (
            code.total * self._warps / SCHEDULERS_PER_SM * constants.issue_cycles,
            code.fp32 * threads * 2 / gpu.fp32_flops_per_clock,
            code.integer * threads / _INTEGER_LANES * constants.issue_cycles,
            code.special * threads / _SPECIAL_LANES,
            code.fp64 * threads * 2 / gpu.fp64_flops_per_clock,
            mma_flops * self._warps / gpu.tensor_flops_per_clock,
            l1 + code.shared_wavefronts * self._warps * constants.shared_wavefront_cycles,
            l2_bytes / constants.l2_bytes_per_cycle + phase.l2_requests * constants.l2_request_cycles,
        )


def _dram_bytes(work: KernelWork, concurrent: int, capacity: float) -> float:
    """A launch's DRAM traffic. L2 serves what concurrent programs also read, and what earlier ones left there."""
    if not work.working_sets:
        return work.unique_bytes
    running = _working_set(work.working_sets, concurrent)
    if running.unique_bytes > capacity:
        reread_bytes = (running.streamed_bytes - running.unique_bytes) * _overflow(running.unique_bytes, capacity)
        return max(work.unique_bytes, (running.unique_bytes + reread_bytes) * work.programs / concurrent)
    programs_in_l2 = work.programs
    for smaller, larger in pairwise(work.working_sets):
        if smaller.unique_bytes <= capacity < larger.unique_bytes:
            share = (capacity - smaller.unique_bytes) / (larger.unique_bytes - smaller.unique_bytes)
            programs_in_l2 = round(smaller.programs + share * (larger.programs - smaller.programs))
    return max(work.unique_bytes, min(capacity, work.unique_bytes) * work.programs / programs_in_l2)


def _spilled_to_dram(
    work: KernelWork, spilled: int, reloads: float, concurrent: int, capacity: float, data_bytes: float
) -> float:
    """Spills that L2 cannot hold go to DRAM on every loop trip. The others go once, if the data evict them."""
    moves = reloads * sum(phase.trips for phase in work.phases) * _overflow(concurrent * spilled, capacity)
    evicted = _overflow(concurrent * (spilled + data_bytes / work.programs), capacity)
    return work.programs * spilled * max(moves, evicted)


def _working_set(known: tuple[WorkingSet, ...], programs: int) -> WorkingSet:
    for smaller, larger in pairwise((WorkingSet(0, 0.0, 0.0), *known)):
        if programs <= larger.programs:
            share = (programs - smaller.programs) / (larger.programs - smaller.programs)
            unique = smaller.unique_bytes + share * (larger.unique_bytes - smaller.unique_bytes)
            streamed = smaller.streamed_bytes + share * (larger.streamed_bytes - smaller.streamed_bytes)
            return WorkingSet(programs, unique, streamed)
    return known[-1]


def _overflow(size: float, capacity: float) -> float:
    """The share of some data that a cache cannot hold."""
    return 1 - capacity / size if size > capacity else 0.0


def _smooth_max(times: Iterable[float], exponent: float) -> float:
    return math.pow(sum([time**exponent for time in times]), 1 / exponent)
