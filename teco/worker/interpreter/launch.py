import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from teco.records.jobs.probe import MaskedFill
from teco.worker.interpreter.errors import TooSlow, UnsupportedKernel
from teco.worker.interpreter.hazards import HazardLog, ProgramId
from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.memory import Buffer
from teco.worker.interpreter.number_formats import FLOATS, SIGNED, Array, Operation, scalar
from teco.worker.interpreter.ops.shapes import stretch
from teco.worker.interpreter.parsing.nodes import Op, bit_width
from teco.worker.interpreter.pointers import Address, PointerOrigin, PointerOrigins
from teco.worker.interpreter.races import Conflict, Lanes, ShadowMemory, Stamps

_LARGE = 2.0**50  # dwarfs real data, while its square is still finite


@cache
def _fill_value(masked_fill: MaskedFill, element: str) -> Array:
    if masked_fill == "zero":
        return scalar(0, element)
    if element in FLOATS:
        return scalar(np.nan if masked_fill == "nan" else min(FLOATS[element].largest, _LARGE), element)
    pattern = 0xA5A5A5A5A5A5A5A5 if masked_fill == "nan" else 0x5B5B5B5B5B5B5B5B  # negative, positive
    return scalar(pattern >> (64 - max(bit_width(element), 8)), element)


def all_inside(index: Array, length: int) -> bool:
    if index.ndim == 0:
        return bool(0 <= index < length)
    magnitudes = index.view(np.uint64)  # negatives become huge
    return bool(magnitudes.item(magnitudes.argmax()) < length)  # argmax has less overhead than max


@dataclass(eq=False)
class LaunchState:
    """The state of a running launch. Programs run in groups, side by side along the first axis of every value."""

    grid: ProgramId
    origins: PointerOrigins
    log: HazardLog
    masked_fill: MaskedFill
    deadline: float | None
    # Only `written` buffers can have data races. None means all, for a kernel that loads pointers from memory.
    written: Collection[Buffer] | None
    read: Collection[Buffer] | None

    def __post_init__(self) -> None:
        self.stamps = Stamps()
        self.inspection = LaunchInspection()
        self.program_ids: Sequence[Array] = ()
        self.changes = 0  # counts writes, so that an endless spin-wait can be detected
        # The remaining time is counted as CPU time, so that a busy machine fails no kernel.
        self._cpu_deadline = None if self.deadline is None else self.deadline - time.monotonic() + time.process_time()
        self._watched = () if self.grid == (1, 1, 1) else self.written
        self._programs: Array = None
        self._shadows: dict[Buffer, ShadowMemory] = {}
        self._views: dict[tuple[int, Any], tuple[PointerOrigin, Array, bool]] = {}

    def start(self, programs: Array) -> None:
        """`programs` has a row of three ids for each program that now runs."""
        self.check_deadline()
        self._programs = programs
        self.program_ids = [
            ids[0] if len(ids) == 1 or not np.count_nonzero(ids != ids[0]) else ids for ids in programs.T
        ]
        self.stamps.start(programs)

    def check_deadline(self, seconds_needed: float = 0.0) -> None:
        if self._cpu_deadline is not None and time.process_time() + seconds_needed > self._cpu_deadline:
            raise TooSlow("the kernel did not finish in time on the virtual GPU; a loop may never end")

    def fill(self, element: str) -> Array:
        return _fill_value(self.masked_fill, element)

    def program_at(self, lanes: Array) -> ProgramId:
        """The first program with one of these lanes set."""
        x, y, z = self._programs[np.argwhere(lanes)[0, 0] if lanes.ndim else 0].tolist()
        return x, y, z

    def load(self, op: Op, address: Address, mask: Array | None, storage: Any) -> tuple[Array, Array | None]:
        """The bits at each address, and which lanes were really read (None for all)."""
        if address.origin.ndim:
            bits, was_read = storage(0), np.False_
            for part, lanes in self.origins.parts(address, mask):
                part_bits, part_read = self.load(op, part, lanes, storage)
                lanes = lanes if part_read is None else part_read
                bits, was_read = np.where(lanes, part_bits, bits), was_read | lanes
            return bits, was_read
        origin, memory, is_watched = self._view(address, storage)
        index, mask = self._bounds_checked(op, origin, memory, address.index, mask)
        if index is None:
            return storage(0), np.False_
        if self.inspection.tracks_reads:
            self.inspection.note_read(origin.buffer, self._flatten(mask, index)[0].index, memory.itemsize)
        if is_watched and op.attributes.get("isVolatile") != "true":
            shadow, units = self._shadow(origin, memory.itemsize, self._flatten(mask, index)[0])
            if conflict := shadow.read(units):
                self._report(op, origin, memory.itemsize, units, conflict)
        return memory.take(index), mask

    def store(self, op: Op, address: Address, mask: Array | None, bits: Array) -> None:
        if address.origin.ndim:
            for part, lanes in self.origins.parts(address, mask):
                self.store(op, part, lanes, bits)
            return
        origin, memory, is_watched = self._view(address, bits.dtype.type)
        index, mask = self._bounds_checked(op, origin, memory, address.index, mask)
        if index is None:
            return
        self.changes += 1
        lanes, (bits,) = self._flatten(mask, index, bits)
        if not is_watched:
            memory[lanes.places] = bits
            return
        shadow, units = self._shadow(origin, memory.itemsize, lanes)
        unit = SIGNED[8 * shadow.unit]
        if conflict := shadow.write(memory.view(unit), units, bits.view(unit)):
            self._report(op, origin, memory.itemsize, units, conflict)

    def update(
        self, op: Op, address: Address, mask: Array | None, operation: Operation, operands: Sequence[Array]
    ) -> Array:
        """An atomic: returns the old bits. Every lane counts, so operands must have their full shape."""
        storage = operands[0].dtype.type
        shape = (len(self._programs), *operands[-1].shape[1:])
        old = np.zeros(shape, storage)
        if address.origin.ndim:
            for part, lanes in self.origins.parts(address, mask):
                old |= self.update(op, part, lanes, operation, operands)
            return old
        origin, memory, is_watched = self._view(address, storage)
        index, mask = self._bounds_checked(op, origin, memory, address.index, mask)
        if index is None:
            return old
        lanes, bits = self._flatten(mask, index, *operands)
        if self.inspection.tracks_reads:
            self.inspection.note_read(origin.buffer, lanes.index, memory.itemsize)
        if is_watched:
            shadow, units = self._shadow(origin, memory.itemsize, lanes)
            if conflict := shadow.update(units):
                self._report(op, origin, memory.itemsize, units, conflict)
        before = operation(memory, lanes.index, *bits)
        self.changes += bool(np.count_nonzero(memory[lanes.places] != before))
        if mask is None:
            return before.reshape(shape)
        old[stretch(mask, shape)] = before
        return old

    def _view(self, address: Address, storage: Any) -> tuple[PointerOrigin, Array, bool]:
        key = (int(address.origin), storage)
        if key not in self._views:
            origin = self.origins.known[key[0]]
            buffer, size = origin.buffer, np.dtype(storage).itemsize
            if buffer.data is None and buffer.nbytes:
                raise UnsupportedKernel(f"{origin.name} has no contents")
            data = np.empty(0, np.uint8) if buffer.data is None else buffer.data
            memory = data[: buffer.nbytes // size * size].view(storage)
            self._views[key] = origin, memory, self._watched is None or buffer in self._watched
        return self._views[key]

    def _bounds_checked(
        self, op: Op, origin: PointerOrigin, memory: Array, index: Array, mask: Array | None
    ) -> tuple[Array | None, Array | None]:
        """Makes every index safe, and masks the out-of-bounds lanes. Gives no index if no lane is left."""
        if mask is not None:
            active = np.count_nonzero(mask)
            if not active:
                return None, None
            if active == mask.size:
                mask = None
        if all_inside(index, len(memory)):
            return index, mask
        if mask is not None and all_inside(index := index * mask, len(memory)):
            return index, mask
        outside = (index < 0) | (index >= len(memory))
        if mask is not None:
            outside = outside & mask
        first = int(index.flat[outside.argmax()])
        self.log.out_of_bounds(op, self.program_at(outside), origin, first, memory.itemsize)
        mask = ~outside if mask is None else mask & ~outside
        return (index * mask, mask) if np.count_nonzero(mask) else (None, None)

    def _flatten(self, mask: Array | None, index: Array, *values: Array) -> tuple[Lanes, list[Array]]:
        """The active lanes of all running programs, and the values in them."""
        own = self.stamps.current
        shape = (len(own), *np.broadcast(index, index if mask is None else mask, *values).shape[1:])
        if mask is None:
            index, *flat = [stretch(value, shape).ravel() for value in (index, *values)]
        else:
            mask = stretch(mask, shape)
            index, *flat = [stretch(value, shape)[mask] for value in (index, *values)]
        if len(own) == 1:
            return Lanes(index, own[0]), flat
        counts = len(index) // len(own) if mask is None else mask.reshape(len(own), -1).sum(1, np.int32)
        return Lanes(index, np.repeat(own, counts)), flat

    def _shadow(self, origin: PointerOrigin, size: int, lanes: Lanes) -> tuple[ShadowMemory, Lanes]:
        """The buffer's shadow, and the lanes in its units, which differ where pointers are cast."""
        buffer = origin.buffer
        if buffer not in self._shadows:
            is_read = self.read is None or buffer in self.read
            self._shadows[buffer] = ShadowMemory(self.stamps, buffer.nbytes, size, is_read)
        shadow = self._shadows[buffer]
        if size < shadow.unit:
            shadow.refine(size)
        return shadow, lanes.subdivided(size // shadow.unit) if size > shadow.unit else lanes

    def _report(self, op: Op, origin: PointerOrigin, size: int, units: Lanes, conflict: Conflict) -> None:
        own = units.own[conflict.lane] if units.own.ndim else self.stamps.current
        element = int(units.index[conflict.lane]) * self._shadows[origin.buffer].unit // size
        program = self.program_at(self.stamps.current == own)
        self.log.race(op, program, origin, element, size, conflict.other, conflict.other_action)
