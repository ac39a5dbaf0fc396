"""Detects data races between programs, by remembering which one last wrote and read each element.

Each stretch of a program's run has a stamp (an epoch), and a shadow array holds a stamp for each element. A program
takes a new stamp after each releasing atomic. What it did before is then ordered before whatever a later
program does after an acquiring atomic. Which lock was taken is not tracked, so a wrong one goes unseen.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import numpy as np

from teco.worker.interpreter.hazards import ProgramId
from teco.worker.interpreter.number_formats import Array

Action = Literal["writes", "reads", "updates atomically"]

_WORTH_SLICING = 2048


@dataclass(frozen=True)
class Conflict:
    lane: int  # in the flattened access
    other: ProgramId | None  # None if several programs were involved
    other_action: Action


class Lanes:
    """The active lanes of one access, flattened and in bounds."""

    __slots__ = ("index", "may_collide", "own", "places")

    def __init__(self, index: Array, own: Array) -> None:
        self.index = index
        self.own = own  # the stamp of each lane, or just one if a single program is running
        self.places: Array = index  # a slice where possible, which numpy reads and writes far faster
        self.may_collide = own.ndim > 0
        is_dense = len(index) >= _WORTH_SLICING and index[-1] - index[0] == len(index) - 1
        if is_dense and not np.count_nonzero(index[1:] <= index[:-1]):
            self.places, self.may_collide = slice(index[0], index[-1] + 1), False

    def subdivided(self, parts: int) -> "Lanes":
        own = np.repeat(self.own, parts) if self.own.ndim else self.own
        return Lanes((self.index[:, None] * parts + np.arange(parts)).ravel(), own)


class Stamps:
    """Hands out stamps, and knows which of them are ordered before the running programs."""

    def __init__(self) -> None:
        self.current: Array = np.int32(0)  # one for each running program
        self.shared = np.int32(0)  # for elements to which the running programs wrote what another had
        self.has_observed = False  # the running program has used the result of an atomic
        self.has_acquired = False
        self._first = 0
        self._starts: list[int] = []
        self._programs: list[Array] = []
        self._released = bytearray(1)

    def start(self, programs: Array) -> None:
        """`programs` has a row of three ids for each program that now runs."""
        self._first = first = len(self._released)
        self._starts.append(first)
        self._programs.append(programs)
        self._released += bytes(len(programs) + 1)
        self.shared = np.int32(first)
        self.current = np.arange(first + 1, first + 1 + len(programs), dtype=np.int32)
        self.has_observed = self.has_acquired = False

    def release(self) -> None:
        if len(self.current) == 1:
            start = int(self.current[0])
            self._released[self._first] = self._released[start] = 1
            self._released.append(0)
            self.current = self.current + np.int32(1)

    def unordered(self, earlier: Array, own: Array) -> Array:
        """Which of the earlier stamps belong to other programs, with nothing to order them."""
        if len(self.current) > 1:
            return (earlier != 0) & (earlier != own)
        foreign = (earlier != 0) & (earlier < self._first)
        if self.has_acquired:
            foreign &= ~np.frombuffer(self._released, np.bool_)[earlier]
        return foreign

    def program(self, stamp: int) -> ProgramId | None:
        group = bisect_right(self._starts, stamp) - 1
        row, programs = stamp - self._starts[group] - 1, self._programs[group]
        if row < 0 or (len(programs) == 1 and group == len(self._starts) - 1):
            return None
        x, y, z = programs[min(row, len(programs) - 1)].tolist()
        return x, y, z


class ShadowMemory:
    """The stamps of the last writers, readers and atomics of one buffer, for each `unit` bytes."""

    def __init__(self, stamps: Stamps, nbytes: int, unit: int, is_read: bool) -> None:
        self.unit = unit
        self._stamps = stamps
        self._length = nbytes // unit + 1
        self._is_read = is_read
        self._writers: Array = None  # negative while the element still has the value that it came with
        self._readers: Array = None  # negative if there were several
        self._updaters: Array = None  # the same, for atomics

    def refine(self, unit: int) -> None:
        """Prepares for accesses narrower than any so far."""
        factor, self.unit = self.unit // unit, unit
        self._length *= factor
        self._writers, self._readers, self._updaters = (
            None if history is None else np.repeat(history, factor)
            for history in (self._writers, self._readers, self._updaters)
        )

    def read(self, lanes: Lanes) -> Conflict | None:
        conflict = self._conflict_with_atomics(lanes)
        if (writers := _stamps_at(self._writers, lanes)) is not None:
            writers = np.maximum(writers, 0)
            racing = self._stamps.unordered(writers, lanes.own) & (writers != self._stamps.shared)
            conflict = conflict or self._first_conflict(racing, writers, "writes")
        self._readers = self._join(self._readers, lanes)
        return conflict

    def write(self, memory: Array, lanes: Lanes, bits: Array) -> Conflict | None:
        """Checks a store and also makes it: where two lanes share an address, the winner shows who collided."""
        places, stamps = lanes.places, lanes.own
        if self._unlocks(lanes):
            memory[places] = bits
            self._stamps.release()
            return None
        conflict, writers = self._conflict_with_atomics(lanes), _stamps_at(self._writers, lanes)
        if writers is not None or self._is_read or self._updaters is not None:
            is_changed = memory[places] != bits
            conflict = conflict or self._conflict_with(self._readers, lanes, is_changed, "reads")
            if writers is not None:
                rewritten = self._stamps.unordered(np.abs(writers), lanes.own)
                conflict = self._first_conflict(rewritten & is_changed, writers, "writes") or conflict
                stamps = np.where(rewritten, self._stamps.shared, stamps)
                is_changed = is_changed | (writers > 0)
            if np.count_nonzero(is_changed) < len(bits):
                stamps = np.where(is_changed, stamps, -stamps)
        if self._writers is None:
            self._writers = np.zeros(self._length, np.int32)
        memory[places] = bits
        self._writers[places] = stamps
        if lanes.may_collide:
            winners = self._writers[places]
            if np.count_nonzero(lost := winners != stamps):
                lost &= np.abs(winners) != lanes.own
                self._writers[places[lost]] = np.sign(winners[lost]) * self._stamps.shared
                conflict = conflict or self._first_conflict(lost & (memory[places] != bits), winners, "writes")
        return conflict

    def update(self, lanes: Lanes) -> Conflict | None:
        conflict = None
        if (writers := _stamps_at(self._writers, lanes)) is not None:
            writers = np.maximum(writers, 0)
            conflict = self._first_conflict(self._stamps.unordered(writers, lanes.own), writers, "writes")
        if not self._stamps.has_observed:  # peeking before a compare-and-swap is sound
            conflict = conflict or self._conflict_with(self._readers, lanes, np.True_, "reads")
        self._updaters = self._join(self._updaters, lanes)
        return conflict

    def _unlocks(self, lanes: Lanes) -> bool:
        """Whether this is a plain store to a lock or counter whose value the program has seen."""
        return self._stamps.has_observed and self._updaters is not None and self._updaters[lanes.places].all()

    def _conflict_with_atomics(self, lanes: Lanes) -> Conflict | None:
        if self._stamps.has_observed:
            return None
        return self._conflict_with(self._updaters, lanes, np.True_, "updates atomically")

    def _conflict_with(self, history: Array, lanes: Lanes, relevant: Array, action: Action) -> Conflict | None:
        earlier = _stamps_at(history, lanes)
        if earlier is None or not np.count_nonzero(earlier != lanes.own):
            return None
        racing = self._stamps.unordered(np.abs(earlier), lanes.own)
        if len(self._stamps.current) > 1:
            racing |= earlier < 0
        return self._first_conflict(racing & relevant, earlier, action)

    def _join(self, history: Array, lanes: Lanes) -> Array:
        """Adds the running programs to those that have touched each element."""
        stamps = lanes.own
        if (earlier := _stamps_at(history, lanes)) is not None:
            others = self._stamps.unordered(np.abs(earlier), lanes.own) | (earlier < 0)
            stamps = np.where(others, -np.abs(earlier), stamps)
        elif history is None:
            history = np.zeros(self._length, np.int32)
        history[lanes.places] = stamps
        if lanes.may_collide and np.count_nonzero(lost := history[lanes.places] != stamps):
            history[lanes.places[lost]] = -np.abs(stamps[lost])
        return history

    def _first_conflict(self, racing: Array, stamps: Array, action: Action) -> Conflict | None:
        if not np.count_nonzero(racing):
            return None
        lane = int(racing.argmax())
        return Conflict(lane, self._stamps.program(abs(int(stamps[lane]))), action)


def _stamps_at(history: Array, lanes: Lanes) -> Array:
    """The stamps at these lanes, or None if they are all untouched, as they mostly are."""
    if history is None:
        return None
    stamps = history[lanes.places]
    return stamps if np.count_nonzero(stamps) else None
