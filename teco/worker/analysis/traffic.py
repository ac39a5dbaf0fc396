"""The traffic that a launch's accesses cause in L1, L2 and DRAM."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from teco.records.work import Access, WorkingSet
from teco.worker.analysis.binary import Site
from teco.worker.analysis.layouts import KINDS
from teco.worker.analysis.tiles import DRAM_ATOM, LINE, SECTOR, Tile, first_request
from teco.worker.analysis.values import Array
from teco.worker.analysis.walk import AccessVisit
from teco.worker.interpreter.memory import Buffer
from teco.worker.interpreter.parsing.nodes import Op

_STAYS_IN_L1 = 32 * 1024  # bytes: what is left of L1 for one stream beside shared memory and the other streams


@dataclass(frozen=True)
class AccessStream:
    """One load, store or atomic of the source, over a whole launch."""

    op: Op
    site: Site
    tile: Tile
    buffer: Buffer | None
    argument: str
    runs: float  # in an average program
    origins: Array  # where its lowest tile starts, in each of the launch's first programs

    @property
    def reads(self) -> bool:
        return KINDS[self.op.name] == "load"

    @property
    def full_tiles(self) -> float:
        """The number of full tiles that an average program's executions add up to."""
        return self.runs * self.tile.fill

    def at_longest(self) -> "AccessStream":
        """In the program whose loops have the most trips."""
        tile = self.tile.at_longest()
        ratios = (new.count / old.count for new, old in zip(tile.loops, self.tile.loops, strict=True) if old.count)
        return replace(self, tile=tile, runs=self.runs * math.prod(ratios))

    def footprint(self, granule: int) -> float:
        """The distinct bytes of one program."""
        granules = min(self.tile.granules(granule, self.tile.loops), self.tile.granules(granule) * max(self.runs, 1))
        return granules * (granule * min(1.0, self.tile.fill))

    def streamed(self, granule: int) -> float:
        """The bytes of one program, counted again on each trip of an outer loop that returns to them."""
        loops = self.tile.loops
        moving = [depth for depth, loop in enumerate(loops) if loop.stride]
        returns = math.prod(loop.count for loop in loops[: moving[-1]] if not loop.stride) if moving else 1
        return self.footprint(granule) * returns


@dataclass(frozen=True)
class Demand:
    """The L1 and L2 traffic of one AccessStream in an average program."""

    l1_wavefronts: float
    l2_bytes: float
    l2_requests: float


def first_origins(visit: AccessVisit | None, programs: int) -> Array:
    if visit is None:
        return np.zeros(programs, dtype=np.int64)
    addresses = visit.pointers.array
    return np.broadcast_to(addresses[(0,) * (addresses.ndim - 1)], programs)


def describe(stream: AccessStream, programs: int, num_warps: int) -> Access:
    tile, site = stream.tile, stream.site
    request = first_request(tile.axes, tile.element, site.width_bytes, site.layout)
    return Access(
        kind=KINDS[stream.op.name],
        line=stream.op.line,
        argument=stream.argument,
        bytes=programs * stream.full_tiles * tile.elements * tile.element,
        element_bytes=tile.element,
        width_bytes=site.width_bytes,
        elements_per_thread=max(1, stream.op.operands[0].type.size // (32 * num_warps)),
        coalescing=min(1.0, request.distinct_bytes / (SECTOR * request.sectors)),
    )


def demand(stream: AccessStream) -> Demand:
    tile, site = stream.tile, stream.site
    request = first_request(tile.axes, tile.element, site.width_bytes, site.layout)
    requests = stream.full_tiles * max(1.0, tile.elements * tile.element / request.bytes)
    wavefronts = requests * max(request.lines, request.bytes / LINE)
    if not stream.reads:  # L1 does not merge writes
        return Demand(wavefronts, requests * request.sectors * SECTOR, requests * request.lines)
    sectors, lines = (stream.full_tiles * tile.granules(size) for size in (SECTOR, LINE))
    miss_rate = 1.0
    if not site.bypasses_l1:
        if stream.buffer and stream.buffer.nbytes <= _STAYS_IN_L1:
            miss_rate = 0.0
        elif stream.footprint(SECTOR) <= _STAYS_IN_L1:
            miss_rate = min(1.0, stream.footprint(SECTOR) / (sectors * SECTOR))
        elif tile.loops and tile.granules(SECTOR) * SECTOR <= _STAYS_IN_L1:
            inner = tile.loops[-1]
            miss_rate = min(1.0, tile.granules(SECTOR, [inner]) / (tile.granules(SECTOR) * max(inner.count, 1)))
    return Demand(wavefronts, miss_rate * sectors * SECTOR, miss_rate * lines)


def working_sets(streams: Sequence[AccessStream], programs: int) -> tuple[WorkingSet, ...]:
    """Programs share a tile when theirs start at the same address. Reads and writes count separately."""
    sampled = len(streams[0].origins) if streams else 1
    sizes = sorted({programs, sampled, *(round(2 ** (i / 2)) for i in range(2 * sampled.bit_length() - 2))})
    windows = np.array(sizes)
    groups: dict[tuple[int, bool], list[AccessStream]] = defaultdict(list)
    for stream in streams:
        groups[id(stream.buffer or stream), stream.reads].append(stream)
    unique, streamed = np.zeros((2, len(sizes)))
    for group in groups.values():
        group_unique, group_streamed = _one_buffer(group, windows)
        unique, streamed = unique + group_unique, streamed + group_streamed
    return tuple(map(WorkingSet, sizes, unique.tolist(), streamed.tolist()))


def _one_buffer(streams: Sequence[AccessStream], windows: Array) -> tuple[Array, Array]:
    sampled = len(streams[0].origins)
    last = np.minimum(windows, sampled) - 1
    beyond = np.maximum(windows / sampled, 1.0)  # later programs are taken to go on as the sampled ones did
    size = streams[0].buffer.nbytes if streams[0].buffer else math.inf
    passes: dict[bytes, list[AccessStream]] = defaultdict(list)
    for stream in streams:
        passes[stream.origins.tobytes()].append(stream)
    unique, streamed = np.zeros((2, len(windows)))
    lowest, highest = np.full(len(windows), math.inf), np.full(len(windows), -math.inf)
    for same_start in passes.values():
        origins = same_start[0].origins
        first_seen = np.sort(np.unique(origins // DRAM_ATOM, return_index=True)[1])
        distinct = np.searchsorted(first_seen, last, side="right")
        low = np.minimum.accumulate(origins)[last]
        # Programs that share a start together touch what the longest does, as under a causal mask.
        longest = [stream.at_longest() for stream in same_start]
        high = np.maximum.accumulate(origins)[last] + max(stream.tile.extent() for stream in longest)
        lowest, highest = np.minimum(lowest, low), np.maximum(highest, high)
        footprints = [stream.footprint(DRAM_ATOM) for stream in same_start]
        shared = distinct * max(stream.footprint(DRAM_ATOM) for stream in longest)
        touched = np.minimum(np.minimum(shared, high - low) * beyond, size)
        # A program that returns early, or whose loop has no trip, has a start but touches nothing there.
        touched = np.minimum(
            touched, windows * sum(stream.footprint(DRAM_ATOM) * min(stream.runs, 1) for stream in same_start)
        )
        unique += touched
        streamed += touched * sum(stream.streamed(DRAM_ATOM) for stream in same_start) / max(footprints)
    # Passes that start at different places can still overlap, as the taps of a stencil do.
    overlap = np.minimum(1.0, np.minimum((highest - lowest) * beyond, size) / np.maximum(unique, 1.0))
    return unique * overlap, streamed * overlap
