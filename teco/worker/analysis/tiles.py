"""The geometry of one access: its strides, and the sectors and cache lines that they make it touch."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from teco.hardware.occupancy import WARP_SIZE
from teco.worker.analysis.layouts import ThreadLayout
from teco.worker.analysis.values import Array, axis_points
from teco.worker.analysis.walk import AccessVisit, LoopVisit
from teco.worker.interpreter.parsing.nodes import Type
from teco.worker.interpreter.pointers import item_size

SECTOR, DRAM_ATOM, LINE = 32, 64, 128  # bytes


@dataclass(frozen=True)
class Axis:
    stride: float  # bytes
    count: float
    descends: bool = False
    most: float = 0.0  # of a loop: the trips of the longest program, where `count` is their mean


@dataclass(frozen=True)
class Tile:
    """The fullest tile that an access was seen to touch, and how the loops around it move it."""

    element: int  # bytes
    axes: tuple[Axis, ...]
    loops: tuple[Axis, ...]  # outermost first
    origin: int
    fill: float  # the share of that tile which an average execution touches

    @property
    def elements(self) -> float:
        return math.prod(axis.count for axis in self.axes)

    def granules(self, size: int, loops: Iterable[Axis] = ()) -> float:
        """How many aligned `size`-byte units (sectors, lines) the tile touches while these loops move it."""
        run, runs, alignment = float(self.element), 1.0, math.gcd(self.origin, size)
        for axis in sorted((*self.axes, *loops), key=lambda axis: axis.stride):
            if axis.stride <= max(run, size):
                run += axis.stride * max(axis.count - 1, 0)
            else:
                runs *= axis.count
                alignment = math.gcd(alignment, int(axis.stride))
        return runs * (math.ceil(run / alignment) * alignment + size - alignment) / size

    def spread(self, runs: float) -> "Tile":
        """For addresses that are unknown: no two lanes, and no two of a program's executions, share memory."""
        tile = replace(self, axes=tuple(axis for axis in self.axes if axis.stride), loops=())
        axes = list(self.axes)
        for index in reversed(range(len(axes))):
            if not axes[index].stride:
                axes[index] = Axis(tile.extent(), axes[index].count)
                tile = replace(tile, axes=(*tile.axes, axes[index]))
        return replace(self, axes=tuple(axes), loops=(Axis(tile.extent(), max(runs, 1.0)),))

    def at_longest(self) -> "Tile":
        return replace(self, loops=tuple(replace(loop, count=max(loop.count, loop.most)) for loop in self.loops))

    def below_start(self) -> int:
        """How far its loops move it down from where it starts, in bytes."""
        return round(sum(loop.stride * max(loop.count - 1, 0) for loop in self.loops if loop.descends))

    def extent(self) -> float:
        """From the first byte that one program touches to the last."""
        return self.element + sum(axis.stride * max(axis.count - 1, 0) for axis in (*self.axes, *self.loops))


@dataclass(frozen=True)
class WarpRequest:
    """What one memory instruction of one warp touches."""

    bytes: int  # over its active lanes, even where they overlap
    distinct_bytes: int
    sectors: int
    lines: int


def active_lanes(mask: Array, type_: Type, steps: int) -> Array:
    """How many lanes of the whole tile a sampled mask stands for."""
    for size in type_.shape:
        mask = mask[0] * float(size) if len(mask) == 1 else np.tensordot(axis_points(size, steps)[1], mask, 1)
    return mask


def measure_tile(visit: AccessVisit, pointer: Type, steps: int) -> Tile | None:
    """None when every sampled lane is masked."""
    rank = len(pointer.shape)
    mask = visit.mask.array if visit.mask else np.ones((1,) * visit.pointers.array.ndim, dtype=bool)
    active = active_lanes(mask, pointer, steps)
    shape = np.broadcast_shapes(active.shape, visit.runs.shape, visit.pointers.array.shape[rank:])
    runs = np.broadcast_to(visit.runs, shape)
    executed = np.where(runs > 0, active, 0)
    if not executed.any():
        return None
    fullest = tuple(map(int, np.unravel_index(executed.argmax(), shape)))
    addresses, lanes = _at(visit.pointers.array, fullest), _at(mask, fullest)
    axes = tuple(_axis(addresses, lanes, axis, size, steps) for axis, size in enumerate(pointer.shape))
    origins = visit.pointers.array[(0,) * rank]
    # A program with a single trip, as the first is under a causal mask, does not show how a loop moves the tile.
    longest = tuple(map(int, np.unravel_index(np.where(executed == executed.max(), runs, 0).argmax(), shape)))
    loops = tuple(_loop_axis(loop, origins, runs, longest) for loop in visit.loops)
    fill = float((executed * runs).sum() / runs.sum()) / math.prod(axis.count for axis in axes)
    return Tile(item_size(pointer), axes, loops, int(addresses.flat[0]), fill)


def _at(array: Array, sample: tuple[int | slice, ...]) -> Array:
    lengths = array.shape[array.ndim - len(sample) :]
    index = (0 if length == 1 and isinstance(at, int) else at for at, length in zip(sample, lengths, strict=True))
    return array[(..., *index)]


def _axis(addresses: Array, lanes: Array, axis: int, size: int, steps: int) -> Axis:
    points, weights = axis_points(size, steps)
    used = np.asarray(lanes.any(axis=tuple(other for other in range(lanes.ndim) if other != axis)))
    count = float(size if len(used) == 1 else weights @ used)
    along = addresses[tuple(slice(None) if other == axis else 0 for other in range(addresses.ndim))].tolist()
    if len(along) == 1:
        return Axis(0.0, count)
    # Where neighbours share an address, as in `offsets // 128`, the stride is a fraction of an element.
    stride = abs(along[1] - along[0]) or (max(along) - min(along)) / int(points[-1])
    return Axis(float(stride), count)


def _loop_axis(loop: LoopVisit, origins: Array, runs: Array, sample: tuple[int, ...]) -> Axis:
    counts = np.broadcast_to(loop.trips, runs.shape)[runs > 0]
    trips = float(counts.mean())
    if loop.axis >= origins.ndim - 1 or origins.shape[loop.axis] == 1:
        return Axis(0.0, trips)
    along = tuple(slice(None) if axis == loop.axis else at for axis, at in enumerate(sample))
    addresses, numbers = _at(origins, along).tolist(), _at(loop.sampled, along).tolist()
    apart = numbers[-1] - numbers[0]
    stride = (max(addresses) - min(addresses)) / apart if apart else 0.0
    return Axis(stride, trips, addresses[-1] < addresses[0], float(counts.max()))


@functools.lru_cache(maxsize=4096)
def first_request(axes: tuple[Axis, ...], element: int, width: int, layout: ThreadLayout | None) -> WarpRequest:
    """Without a layout, lanes follow the smallest strides."""
    offsets = [0.0]
    order = layout.order if layout else sorted(range(len(axes)), key=lambda i: axes[i].stride or math.inf)
    for position, index in enumerate(order):
        each = layout.elements_per_thread[index] if layout else width // element if position == 0 else 1
        lanes = layout.lanes[index] if layout else WARP_SIZE // len(offsets)
        lanes = min(lanes, math.ceil(axes[index].count / each))
        offsets = [offset + lane * each * axes[index].stride for lane in range(lanes) for offset in offsets]
    starts = {int(offset) // width * width for offset in offsets}
    sectors, lines = ({start // size for start in starts} for size in (SECTOR, LINE))
    return WarpRequest(len(offsets) * width, len(starts) * width, len(sectors), len(lines))
