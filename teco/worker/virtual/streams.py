"""The virtual GPU's clock, streams and events."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


class Streams:
    """The virtual GPU's streams and their one clock. Overlap between streams is not modelled."""

    def __init__(self, event_overhead_ms: float) -> None:
        self.clock_ms = 0.0
        self.event_overhead_ms = event_overhead_ms
        self.default = self.current = Stream(self)
        self.unjoined: set[Stream] = set()  # side streams with work that nothing has waited for

    def add_work(self, ms: float) -> None:
        self.clock_ms += ms
        if self.current is not self.default:
            self.unjoined.add(self.current)

    @contextlib.contextmanager
    def using(self, stream: "Stream | None") -> Iterator[None]:
        with mock.patch.object(self, "current", stream or self.current):
            yield


class Stream:
    cuda_stream = 0

    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def wait_stream(self, other: "Stream") -> None:
        self._streams.unjoined.discard(other)

    def wait_event(self, event: "Event") -> None:
        event.synchronize()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event(self._streams)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._streams.unjoined.discard(self)


class Event:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._stream = streams.current
        self._ms = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._stream, self._ms = stream or self._streams.current, self._streams.clock_ms

    def elapsed_time(self, end: "Event") -> float:
        return end._ms - self._ms + self._streams.event_overhead_ms

    def wait(self, stream: Any = None) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()
