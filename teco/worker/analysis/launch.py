"""Builds one launch's KernelWork: its instructions, memory traffic and flops."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from teco.records.text import one_line
from teco.records.work import (
    GUESSED_ACCESS,
    Instructions,
    KernelWork,
    Phase,
    Resources,
    WorkingSet,
)
from teco.worker.analysis import traffic
from teco.worker.analysis.binary import Binary, read_binary
from teco.worker.analysis.layouts import KINDS
from teco.worker.analysis.structure import Structure, is_dot, loop_body
from teco.worker.analysis.tiles import DRAM_ATOM, SECTOR, active_lanes, measure_tile
from teco.worker.analysis.traffic import AccessStream
from teco.worker.analysis.values import Array, Guess
from teco.worker.analysis.walk import GOLDEN_RATIO, SamplingPlan, Walk
from teco.worker.interpreter.memory import Argument, Pointer
from teco.worker.interpreter.parsing.nodes import Block, Op

Grid = tuple[int, int, int]

# Three walks sample: the trip counts of many programs, the tiles of a few, and the first addresses of neighbours.
_PROGRAMS_FOR_TRIPS, _PROGRAMS_FOR_TILES, _NEIGHBOURS = 512, 16, 2048
_PROGRAMS_FOR_MASKS, _STEPS_FOR_MASKS = 64, 8
_TRIPS_BY_DEPTH = (3, 2, 2, 2)
_STEPS_BY_RANK = (1, 64, 16, 2)


def analyse_launch(
    ttir: str, ttgir: str, ptx: str, grid: Grid, arguments: Sequence[Argument], resources: Resources
) -> KernelWork:
    """The work of a launch with these TTIR arguments. Never raises: `guesses` says what could not be analysed."""
    programs = math.prod(max(size, 0) for size in grid)
    if not programs:
        return KernelWork(0)
    try:
        return _analyse(read_binary(ttir, ttgir, ptx), grid, arguments, resources)
    except Exception as error:  # an estimate is advice, so an odd kernel must not end the run
        buffers = {argument.buffer.address: argument.buffer for argument in arguments if isinstance(argument, Pointer)}
        size = float(sum(buffer.nbytes for buffer in buffers.values()))
        reason = one_line(f"{type(error).__name__}: {error}")
        return KernelWork(
            programs,
            bytes_moved=size,
            unique_bytes=size,
            working_sets=(WorkingSet(programs, size, size),),
            guesses=(f"the kernel could not be analysed ({reason}), so it is taken to touch each tensor once",),
        )


def _analyse(binary: Binary, grid: Grid, arguments: Sequence[Argument], resources: Resources) -> KernelWork:
    programs = math.prod(grid)
    plan = SamplingPlan(_spread(programs, _PROGRAMS_FOR_TRIPS), _TRIPS_BY_DEPTH, steps=2, follows="control")
    flow = Walk(binary.structure, grid, arguments, plan)
    runs = defaultdict(float, {block: float(counts.mean()) for block, counts in flow.runs.items()})
    streams, guesses = _streams(binary, grid, arguments, flow)
    accesses = tuple(traffic.describe(stream, programs, resources.num_warps) for stream in streams)
    seen = {stream.op for stream in streams}
    if all(op in seen or KINDS[op.name] == "load" for op in binary.structure.accesses):
        most = (programs * _most_bytes(binary.structure, flow, stream) for stream in streams)
        accesses = tuple(replace(access, most_bytes=each) for access, each in zip(accesses, most, strict=True))
    working_sets = traffic.working_sets(streams, programs)
    atomics = [stream for stream in streams if KINDS[stream.op.name] == "atomic"]
    atomic_sectors = programs * sum(traffic.demand(stream).l2_bytes for stream in atomics) / SECTOR
    atomic_bytes = traffic.working_sets(atomics, programs)[-1].unique_bytes
    work = KernelWork(
        programs=programs,
        bytes_moved=float(sum(access.bytes for access in accesses)),
        unique_bytes=working_sets[-1].unique_bytes,
        atomic_sectors=atomic_sectors,
        atomic_depth=atomic_sectors / max(1.0, atomic_bytes / SECTOR),
        local_array_bytes=binary.local_array_bytes,
        imbalance=_imbalance(binary, flow, programs),
        phases=tuple(_phase(binary, loop, flow, runs, streams, resources) for loop in binary.code),
        accesses=accesses,
        working_sets=working_sets,
        guesses=guesses,
        unmasked=_unmasked(binary.structure, grid, arguments),
    )
    return _with_flops(work, binary, runs)


def _most_bytes(structure: Structure, flow: Walk, stream: AccessStream) -> float:
    """Of one program. Samples tell only roughly how often a rare branch is taken, so it counts as always taken."""
    loops = structure.scopes[structure.accesses[stream.op]].loops
    runs = float(flow.runs[loop_body(loops[-1])].max()) if loops else 1.0
    return max(1.0, runs) * stream.tile.elements * stream.tile.element


def _spread(programs: int, count: int) -> Array:
    """One program from each of `count` equal parts of the grid. A small grid is repeated, to sample more trips."""
    if programs <= count:
        return np.tile(np.arange(programs), count // programs)
    parts = np.arange(count)
    return np.asarray((parts + (parts * GOLDEN_RATIO) % 1) * (programs / count), dtype=np.int64)


def _streams(
    binary: Binary, grid: Grid, arguments: Sequence[Argument], flow: Walk
) -> tuple[list[AccessStream], tuple[str, ...]]:
    """The accesses that move anything, and all that was guessed on the way to them."""
    structure, programs = binary.structure, math.prod(grid)
    steps = _STEPS_BY_RANK[min(structure.rank, len(_STEPS_BY_RANK) - 1)]
    plan = SamplingPlan(_spread(programs, _PROGRAMS_FOR_TILES), _TRIPS_BY_DEPTH, steps)
    tiles = Walk(structure, grid, arguments, plan)
    reached = {block: counts for block, counts in flow.runs.items() if counts.any()}
    if missed := [each for each in structure.accesses.values() if each in reached and not tiles.runs[each].any()]:
        rare = _spread(programs, _PROGRAMS_FOR_TRIPS)[sorted({reached[block].argmax() for block in missed})]
        tiles = Walk(structure, grid, arguments, replace(plan, programs=np.concatenate((plan.programs, rare))))
    neighbours = np.arange(min(programs, _NEIGHBOURS))
    starts = Walk(structure, grid, arguments, SamplingPlan(neighbours))
    streams, guessed = [], set()
    for op, visit in tiles.visits.items():
        block, first = structure.accesses[op], starts.visits.get(op)
        guess = max(visit.pointers.guessed, (first or visit).pointers.guessed)
        if guess or (visit.mask and visit.mask.guessed):
            guessed.add(op.line)
        if block not in reached or not (tile := measure_tile(visit, op.operands[0].type, steps)):
            continue
        base, count = visit.pointers.base, float(reached[block].mean())
        buffer, name = (tiles.buffers[base], base.name) if base else (None, "")
        origins = traffic.first_origins(first, len(neighbours)) - tile.below_start()
        if guess == Guess.ARBITRARY:
            if buffer and not flow.endless.isdisjoint(structure.scopes[block].loops):
                count = max(count, buffer.nbytes / (programs * tile.fill * tile.elements * tile.element))
            tile = tile.spread(count)
            origins = neighbours * max(math.ceil(tile.extent()), DRAM_ATOM)
        streams.append(AccessStream(op, binary.sites[op], tile, buffer, name, count, origins))
    found = [*(each for walk in (flow, tiles, starts) for each in walk.guesses.items()), (GUESSED_ACCESS, guessed)]
    return streams, tuple(dict.fromkeys(form.format(line) for form, lines in found for line in sorted(lines)))


def _unmasked(structure: Structure, grid: Grid, arguments: Sequence[Argument]) -> float:
    if not structure.masks:
        return 1.0
    plan = SamplingPlan(_spread(math.prod(grid), _PROGRAMS_FOR_MASKS), _TRIPS_BY_DEPTH, _STEPS_FOR_MASKS, "masking")
    shares = [1.0]
    for op, (condition, runs) in Walk(structure, grid, arguments, plan).conditions.items():
        mask = structure.masks[op]
        if not condition.guessed and runs.any():
            lanes = active_lanes(condition.array.astype(bool), mask.condition.type, plan.steps)
            lanes, runs = np.broadcast_arrays(lanes, runs)
            true = float(np.average(lanes, weights=runs)) / mask.condition.type.size
            shares.append({True: true, False: 1 - true, None: min(true, 1 - true) or 1.0}[mask.keeps])
    return min(shares)


def _phase(
    binary: Binary,
    loop: Op | None,
    flow: Walk,
    runs: dict[Block, float],
    streams: list[AccessStream],
    resources: Resources,
) -> Phase:
    counts = np.zeros(len(fields(Instructions)))
    for block, per_run in binary.code[loop].items():
        counts += per_run * runs[block]
    instructions = Instructions(*counts.tolist())
    if binary.uses_tensor_memory:
        flops = sum(
            runs[block] * count * op.operands[0].type.bits / 16
            for block, scope in binary.structure.scopes.items()
            for op, count in scope.flops.items()
            if is_dot(op) and binary.phase_of(block) is loop
        )
        instructions = replace(instructions, group_mma_flops=flops / resources.num_warps)
    own = [stream for stream in streams if binary.phase_of(binary.structure.accesses[stream.op]) is loop]
    demands = [traffic.demand(stream) for stream in own]
    prefetch = binary.prefetch[loop]
    return Phase(
        line=loop.line if loop else 0,
        trips=runs[loop_body(loop)] if loop else 1.0,
        entries=float(np.mean(flow.entries.get(loop, 0.0))) if loop else 1.0,
        prefetch=max(1, resources.num_stages - 1) if prefetch is None else prefetch,
        instructions=instructions,
        l1_wavefronts=float(sum(demand.l1_wavefronts for demand in demands)),
        l2_bytes=float(sum(demand.l2_bytes for demand in demands)),
        l2_requests=float(sum(demand.l2_requests for demand in demands)),
    )


def _imbalance(binary: Binary, flow: Walk, programs: int) -> float:
    instructions = np.ones(1)
    for blocks in binary.code.values():
        for block, per_run in blocks.items():
            instructions = instructions + per_run[0] * flow.runs.get(block, 0.0)
    by_program = instructions.reshape(-1, min(programs, len(instructions))).mean(axis=0)
    return float(by_program.max() / by_program.mean())


def _with_flops(work: KernelWork, binary: Binary, runs: dict[Block, float]) -> KernelWork:
    flops: dict[Op, float] = {
        op: work.programs * runs[block] * count
        for block, scope in binary.structure.scopes.items()
        for op, count in scope.flops.items()
    }
    dots = [op for op in flops if is_dot(op)]
    return replace(
        work,
        flops=float(sum(flops.values())),
        tensor_flops=float(sum(flops[op] for op in dots if op.line not in binary.fma_dot_lines)),
        fma_dot_flops=float(sum(flops[op] for op in dots if op.line in binary.fma_dot_lines)),
        fp64_flops=float(sum(count for op, count in flops.items() if op.operands[0].type.element == "f64")),
        dot_bits=min((op.operands[0].type.bits for op in dots), default=0),
    )
