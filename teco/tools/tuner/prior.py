"""The tuner's prior: what a launch would need and cost under configs that have not been compiled.

The cost model proper reads compiled code, so it cannot rank thousands of configs. This one reads the
kernel's source, and only has to put trials in a sensible order: its numbers are never shown. Every
constant is a round figure for NVIDIA GPUs in general. Arrays hold one entry for each config.
"""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from teco.hardware.gpus import RESERVED_SHARED_BYTES, Gpu
from teco.hardware.occupancy import REGISTERS_PER_SM, SCHEDULERS_PER_SM, WARP_SIZE
from teco.records.profile import Launch
from teco.tools.knobs.footprint import PROGRAM_COUNTS, PROGRAM_IDS, BlockAccess, BlockReduction, Dot, Footprint, Loop
from teco.tools.knobs.knob import Knob, KnobUse
from teco.tools.knobs.syntax import evaluate, names

Array = NDArray[np.float64]

MAX_REGISTERS = 255
_BASE_REGISTERS = 32
_LAUNCH_CYCLES = 6000
_PROGRAM_CYCLES = 500  # to start a program and compute its addresses
_PROGRAMS_PER_CYCLE = 1.0  # that the whole GPU can start
_MEMORY_LATENCY = 600
_BARRIER_CYCLES = 60
_LOOP_INSTRUCTIONS = 30  # per warp and trip
_ELEMENT_INSTRUCTIONS = 6  # per element that passes through registers
_REDUCED_INSTRUCTIONS = 10  # per element of a reduction, with the arithmetic that leads to it
_SHUFFLE_INSTRUCTIONS = 30  # per warp and reduction, and as many again between warps
_SHARED_BYTES_PER_CYCLE = 128
_L2_PORT_BYTES_PER_CYCLE = 64  # of one SM
_L2_OVER_DRAM = 2.5
_VECTOR_BYTES = 16
_LIVE_OPERANDS = 0.4  # of those that a thread reads for a dot on the FMA units, which is unrolled in full
_MAY_NOT_FIT = 3  # a config that is likely to exceed shared memory counts as this much slower
_UNKNOWN_TRIPS = 8
_UNKNOWN_SIZE = 64


@dataclass(frozen=True)
class Forecast:
    cycles: Array
    shared_bytes: Array  # at least this much
    largest_block: Array  # in elements
    elements_per_thread: Array  # of the largest block that must live in registers
    resident_warps: Array
    launch_traits: tuple[Array, ...] = ()  # the fields of ConfigTraits after the first


def forecast(
    gpu: Gpu, launch: Launch, body: Footprint, settings: Sequence[tuple[Knob, KnobUse, Array]], rows: int
) -> Forecast:
    """`launch` is how the source as given runs, and `settings` are the values to consider, the last being its own."""
    program = _ProgramModel(gpu, launch, body, settings, rows)
    resident = program.resident()
    each_sm = np.ceil(program.count / gpu.sm_count)
    together = np.minimum(each_sm, resident)
    busy, alone = program.cycles()
    full_waves, rest = np.divmod(each_sm, together)
    on_sms = full_waves * _overlap(together * busy, alone) + (rest > 0) * _overlap(rest * busy, alone)
    dram = program.dram_bytes(together * gpu.sm_count) / _dram_bytes_per_cycle(gpu)
    cycles = _LAUNCH_CYCLES + _overlap(on_sms, dram, program.count / _PROGRAMS_PER_CYCLE)
    per_thread, resident_warps = program.live_elements() / program.threads, together * program.warps
    trips = np.max([program.zero + 1, *(program.trips(access.loops) for access in body.accesses)], axis=0)
    shared = program.likely_shared_bytes()
    may_not_fit = shared > max(gpu.max_shared_per_block, shared[-1])
    return Forecast(
        cycles=cycles * (1 + 8 * program.spilled_share() ** 2) * np.where(may_not_fit, _MAY_NOT_FIT, 1),
        shared_bytes=program.shared_bytes(),
        largest_block=program.largest(body.shapes),
        elements_per_thread=per_thread,
        resident_warps=resident_warps,
        launch_traits=(
            program.zero + bool(body.dots),
            *np.log2([per_thread, resident_warps, program.warps]),
            program.stages,
            program.shared_bytes() / gpu.max_shared_per_block,
            *np.log2([program.count / gpu.sm_count, trips]),
        ),
    )


def numbers(launch: Launch) -> dict[str, float]:
    return {name: float(value) for name, value in launch.non_pointers.items() if isinstance(value, int | float)}


def _dram_bytes_per_cycle(gpu: Gpu) -> float:
    return gpu.bandwidth_gbps * 1e3 / gpu.clock_mhz


def _overlap(*times: Any) -> Array:
    """The time of things that run side by side, which never hide each other completely."""
    return np.asarray(sum(np.power(time, 4.0) for time in times) ** 0.25)


class _ProgramModel:
    """One program of the launch."""

    def __init__(
        self,
        gpu: Gpu,
        launch: Launch,
        body: Footprint,
        settings: Sequence[tuple[Knob, KnobUse, Array]],
        rows: int,
    ) -> None:
        self.gpu, self.launch, self.body = gpu, launch, body
        self.zero = np.zeros(rows)
        self.given: Mapping[str, float] = numbers(launch) | launch.options
        self.values: dict[str, Any] = dict(self.given)
        self.group: Any = 1.0
        self.sharing: Any = 1.0  # this many programs share the loops of one of the launch's
        grid = [self.zero + size for size in launch.grid]
        for knob, use, values in settings:
            before = self.given.get(use.parameter, 1.0)
            self.values[use.parameter] = values
            if knob.kind == "group":
                self.group = values
            elif knob.kind == "num_stages":  # perhaps a loop's own, under another name
                self.values["num_stages"] = values
            if use.sm_axis is not None:
                self.sharing = values / (use.seen_in(launch) or 1)
            elif use.multiplies_grid:
                # The axis of that length, or else the second, where the built-in splits put their programs.
                axis = next((axis for axis in (1, 0, 2) if launch.grid[axis] == before), 1)
                grid[axis] *= values / before
            elif use.divides_grid:
                length = evaluate(body.spans.get(use.parameter), self.given)
                if not length > 0 and use.parameter in body.axes and launch.grid[body.axes[use.parameter]] == 1:
                    length = before * self._filled_share(use.parameter)
                grid[body.axes.get(use.parameter, 0)] *= (
                    np.ceil(length / values) / math.ceil(length / before) if length > 0 else before / values
                )
            for count in use.trip_counts:
                self.values[count] = np.ceil(self.values.get(count, np.nan) * before / values)
        working = [size for axis, size in enumerate(grid) if axis not in body.idle_axes]
        self.count = np.maximum(1, np.round(math.prod(working, start=self.zero + self.sharing)))
        self.values |= dict(zip(PROGRAM_COUNTS, grid, strict=True))
        self.values |= {name: np.maximum(0, size - 1) / 2 for name, size in zip(PROGRAM_IDS, grid, strict=True)}
        self.warps = self.zero + self.values["num_warps"]
        self.stages = self.zero + self.values["num_stages"]
        self.threads = self.warps * WARP_SIZE
        self.operands = list(dict.fromkeys(access for dot in body.dots for access in dot.operands))

    def _filled_share(self, block: str) -> float:
        """Of a block whose length is loaded, such as a few new tokens, as the launch's stores show it."""
        stores = [each for each in self.body.accesses if each.writes and not each.loops]
        stores = [each for each in stores if any(block in names(size) for size in each.shape)]
        whole = sum(math.prod(evaluate(n, self.given) for n in one.shape) * self.width(one.pointer) for one in stores)
        wanted = {("store", each.pointer) for each in stores}
        written = sum(each.bytes for each in self.launch.work.accesses if (each.kind, each.argument) in wanted)
        return min(1.0, written / whole / self.launch.work.programs) if written and whole > 0 else 1.0

    def size(self, node: ast.expr) -> Array:
        return np.asarray(self.zero + np.maximum(1, np.nan_to_num(evaluate(node, self.values), nan=_UNKNOWN_SIZE)))

    def elements(self, shape: Sequence[ast.expr]) -> Array:
        return math.prod(map(self.size, shape), start=self.zero + 1)

    def largest(self, shapes: Sequence[Sequence[ast.expr]]) -> Array:
        return np.asarray(np.max([self.zero + 1, *map(self.elements, shapes)], axis=0))

    def width(self, pointer: str) -> float:
        """Bytes per element."""
        dtype = self.launch.pointers.get(pointer) or next(iter(self.launch.pointers.values()), "float32")
        bits = re.search(r"\d+", dtype)
        return max(1.0, int(bits[0]) / 8) if bits else 1.0

    def bytes(self, access: BlockAccess) -> Array:
        return self.elements(access.shape) * self.width(access.pointer)

    def trips(self, loops: Sequence[Loop]) -> Array:
        total = self.zero + 1
        for loop in loops:
            start, stop, step = (evaluate(bound, self.values) for bound in (loop.start, loop.stop, loop.step))
            with np.errstate(all="ignore"):
                known = np.ceil((stop - start) / step)
                guess = np.nan_to_num(_UNKNOWN_TRIPS * evaluate(loop.step, self.given) / step, nan=_UNKNOWN_TRIPS)
            total = total * np.maximum(1, np.where(np.isfinite(known), known, guess))
        return np.asarray(np.maximum(1, total / self.sharing))

    def dot_width(self, dot: Dot) -> float:
        return 4.0 if dot.widened else self.width(dot.operands[0].pointer if dot.operands else "")

    def is_on_fma_units(self, dot: Dot) -> bool:
        """As with `input_precision="ieee"`. No block size changes that, so the launch as given shows it."""
        work = self.launch.work
        return work.fma_dot_flops > 0 and (not work.tensor_flops or self.dot_width(dot) >= 4)

    def thread_operands(self, dot: Dot) -> Array:
        """The elements that one thread reads from shared memory, for its square of a result on the FMA units."""
        area = np.maximum(1, self.elements((dot.m, dot.n)) / self.threads)
        return np.asarray(2 * np.sqrt(area) * self.size(dot.k))

    def is_for_warp_groups(self, dot: Dot) -> NDArray[np.bool_]:
        return np.asarray((self.gpu.capability[0] in (9, 10)) & (self.size(dot.m) >= 64) & (self.warps >= 4))

    def warp_tile(self, dot: Dot) -> tuple[Array, Array, Array]:
        """How many units share a dot, and each one's rows and columns. On Hopper a unit is four warps."""
        m, n = self.size(dot.m), self.size(dot.n)
        as_group = self.is_for_warp_groups(dot)
        units = np.where(as_group, self.warps / 4, self.warps)
        area = m * n / units
        rows = np.clip(np.exp2(np.ceil(np.log2(area) / 2)), np.maximum(area / n, np.where(as_group, 64, 16)), m)
        return units, rows, np.maximum(area / rows, 8)

    def shared_bytes(self) -> Array:
        """The operands of the dot that needs most. In a loop, each stage but one holds a copy."""
        buffers = np.maximum(1, self.stages - 1)
        needs = [
            sum((self.bytes(access) * (buffers if access.loops else 1) for access in dot.operands), self.zero)
            for dot in self.body.dots
        ]
        return np.asarray(np.max([self.zero, *needs], axis=0))

    def likely_shared_bytes(self) -> Array:
        """Also operands that are computed, and the loads that they are computed from, such as packed weights."""
        needs = [self.shared_bytes()]
        for dot in self.body.dots:
            needs.append((self.size(dot.m) + self.size(dot.n)) * self.size(dot.k) * self.dot_width(dot))
            loads = [each for each in self.body.accesses if dot.loops and each.loops == dot.loops and not each.writes]
            buffers = sum(map(self.bytes, loads), self.zero) * np.maximum(1, self.stages - 1)
            needs.append(buffers + self.is_for_warp_groups(dot) * (self.stages > 1) * self.bytes_in_use(dot, loads))
        return np.asarray(np.max(needs, axis=0))

    def bytes_in_use(self, dot: Dot, loads: Sequence[BlockAccess]) -> Array:
        """A warp group multiplies straight from shared memory, which holds one more copy of the operands for it."""
        loaded = sum((self.bytes(each) for each in loads if each in self.operands), self.zero)
        is_right_loaded = any(ast.dump(size) == ast.dump(dot.n) for each in dot.operands for size in each.shape)
        computed = 0 if is_right_loaded else self.elements((dot.k, dot.n)) * self.dot_width(dot)
        return np.asarray((loaded + computed) * (not self.is_on_fma_units(dot)))

    def live_elements(self) -> Array:
        in_registers = [access.shape for access in self.body.accesses if access not in self.operands]
        results = [(dot.m, dot.n) for dot in self.body.dots]
        return self.largest(in_registers + results if results else self.body.shapes)

    def registers(self) -> Array:
        results = sum((self.elements((dot.m, dot.n)) for dot in self.body.dots[:3]), self.zero)
        words = np.maximum(results, self.live_elements() * (1 if self.body.dots else 2))
        for access in self.operands[:3]:
            # A 64-bit address for each vector, and half of the data unless it is copied asynchronously.
            words = words + self.bytes(access) * (2 / _VECTOR_BYTES + (self.stages < 2) / 8)
        fragments = self.zero
        for dot in self.body.dots[:1]:
            units, rows, columns = self.warp_tile(dot)
            fragments = (units == self.warps) * (rows + columns) * 16 * self.dot_width(dot) / 4 / WARP_SIZE
        unrolled = [_LIVE_OPERANDS * self.thread_operands(dot) for dot in self.body.dots if self.is_on_fma_units(dot)]
        return np.asarray(_BASE_REGISTERS + words / self.threads + np.max([fragments, *unrolled], axis=0))

    def register_limit(self) -> Array:
        return np.asarray(np.minimum(MAX_REGISTERS, REGISTERS_PER_SM / self.threads))

    def spilled_share(self) -> Array:
        return np.asarray(np.maximum(0, 1 - self.register_limit() / self.registers()))

    def resident(self) -> Array:
        limits = [
            self.zero + self.gpu.max_blocks_per_sm,
            self.gpu.max_threads_per_sm / self.threads,
            REGISTERS_PER_SM / (np.minimum(self.registers(), self.register_limit()) * self.threads),
            (self.gpu.max_shared_per_block + RESERVED_SHARED_BYTES)
            / (self.likely_shared_bytes() + RESERVED_SHARED_BYTES),
        ]
        return np.asarray(np.maximum(1, np.floor(np.min(limits, axis=0))))

    def cycles(self) -> tuple[Array, Array]:
        """How long it keeps an SM's busiest unit busy, and how long it takes with an SM to itself."""
        busy, alone = self.zero, self.zero + _PROGRAM_CYCLES
        parts: list[BlockAccess | Dot] = [*self.body.accesses, *self.body.dots]
        for loops in dict.fromkeys(part.loops for part in parts):
            accesses = [access for access in self.body.accesses if access.loops == loops]
            dots = [dot for dot in self.body.dots if dot.loops == loops]
            reductions = [each for each in self.body.reductions if each.loops == loops]
            compute, shared, transfer = self._trip(accesses, dots, reductions)
            own = _overlap(compute * np.maximum(1, SCHEDULERS_PER_SM / self.warps), shared, transfer)
            own = own + _BARRIER_CYCLES * max(1, len(dots))
            waiting = own + _MEMORY_LATENCY * any(not access.writes for access in accesses)
            if loops and dots:
                waiting = np.where(self.stages > 2, _overlap(own, waiting / np.maximum(1, self.stages - 1)), waiting)
            trips = self.trips(loops)
            busy, alone = busy + trips * _overlap(compute, shared, transfer), alone + trips * waiting
        return busy, alone

    def _trip(
        self, accesses: list[BlockAccess], dots: list[Dot], reductions: list[BlockReduction]
    ) -> tuple[Array, Array, Array]:
        """Cycles of arithmetic, of shared memory and of L2, for one pass over a loop's body."""
        instructions, products, shared, moved = self.warps * _LOOP_INSTRUCTIONS, self.zero, self.zero, self.zero
        for access in accesses:
            size, width = self.bytes(access), self.width(access.pointer)
            run = self.size(access.shape[-1]) * width if access.shape else 32
            moved = moved + size * (1 + _VECTOR_BYTES / run)  # short runs waste part of each request
            per_byte = 4 / _VECTOR_BYTES if access in self.operands else _ELEMENT_INSTRUCTIONS / width
            # A block smaller than the program is repeated in the spare threads.
            instructions = instructions + np.maximum(size, self.threads * width) * per_byte / WARP_SIZE
        for reduction in reductions:
            shuffles = self.warps * _SHUFFLE_INSTRUCTIONS * (1 + (self.warps > 1))
            instructions = instructions + shuffles + self.elements(reduction.shape) * _REDUCED_INSTRUCTIONS / WARP_SIZE
        for dot in dots:
            units, rows, columns = self.warp_tile(dot)
            k, width = self.size(dot.k), self.dot_width(dot)
            shared = shared + k * width * (self.size(dot.m) + self.size(dot.n))
            if self.is_on_fma_units(dot):
                products = products + 2 * self.elements((dot.m, dot.n)) * k / self.gpu.fp32_flops_per_clock
                shared = shared + self.threads * self.thread_operands(dot) * width / 2  # threads share some reads
            else:
                products = products + units * rows * columns * k * width / self.gpu.tensor_flops_per_clock
                shared = shared + k * width * units * (rows + columns)
        active = np.minimum(self.count, self.gpu.sm_count)
        l2_rate = np.minimum(_L2_PORT_BYTES_PER_CYCLE, _L2_OVER_DRAM * _dram_bytes_per_cycle(self.gpu) / active)
        return (
            _overlap(products, instructions / SCHEDULERS_PER_SM),
            shared / _SHARED_BYTES_PER_CYCLE,
            moved / l2_rate,
        )

    def dram_bytes(self, wave: Array) -> Array:
        """Programs that run at the same time share their dots' operands through L2."""
        sharing: Any = 1.0
        for dot in self.body.dots[:1]:
            m, n = self.size(dot.m), self.size(dot.n)
            wave = np.minimum(wave, self.count)
            side = np.sqrt(self.count * m / n)  # tiles across, were the result square
            rows = np.minimum(wave, np.maximum(self.group, wave / side))
            sharing = np.minimum(1, (rows * m + wave / rows * n) / (wave * (m + n)))
        traffic = self.zero
        for access in self.body.accesses:
            traffic = traffic + self.bytes(access) * self.trips(access.loops) * (1 if access.writes else sharing)
        return np.asarray(self.count * traffic)
