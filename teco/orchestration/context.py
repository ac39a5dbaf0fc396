"""The state of a run. It changes only by an event, which is in the journal before anything acts on it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import filelock

from teco.records import codec
from teco.records.errors import InputError
from teco.records.files import write_atomically
from teco.records.run.journal import Event, Noted, Retimed, Started, read_journal
from teco.records.run.state import RunState


class Observer(Protocol):
    """Shows a run's progress. It is called from several threads."""

    def status(self, text: str) -> None:
        return None

    def event(self, event: Event, state: RunState) -> None:
        return None

    def agent_step(self, text: str) -> None:
        return None


class SilentObserver(Observer):
    """Shows nothing."""


class OptimizationContext(RunState):
    """A run's state together with its journal, which this object alone writes."""

    def __init__(self, path: Path, observer: Observer, started: Started | None = None) -> None:
        """Starts a journal with `started`, or goes on with the one at `path`."""
        self.path = path
        self.observer = observer
        self._lock = threading.RLock()
        self._held: list[str] | None = None
        self._owner = filelock.FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
        try:
            self._owner.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"the run in {path} is still going on") from None
        try:
            if started:
                write_atomically(path, _line(started), durable=False)
            super().__init__(read_journal(path))
        except BaseException:
            self.close()
            raise
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)  # a kill may have left half a line
        observer.event(self.started, self)

    def record(self, event: Event) -> None:
        with self._lock:
            if self._held is not None and isinstance(event, Noted | Retimed):
                self._held += [event.text] if isinstance(event, Noted) else []
                return
            self._append(event)
            self.apply(event)
            self.observer.event(event, self)

    @contextlib.contextmanager
    def holding_back(self) -> Iterator[list[str]]:
        """For work whose result may yet be replaced. Its notes go into the list, and its new times are dropped."""
        self._held = held = list[str]()
        try:
            yield held
        finally:
            self._held = None

    def note(self, text: str, *, until_resumed: bool = False) -> None:
        if text not in self.notes:
            self.record(Noted(text, until_resumed))

    def close(self) -> None:
        Path(self._owner.lock_file).unlink(missing_ok=True)
        self._owner.release()

    def _append(self, event: Event) -> None:
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as journal:
                journal.write(_line(event))
        except OSError as error:
            os.truncate(self.path, size)  # half a line would spoil the next event too
            raise OSError(error.errno, error.strerror, str(self.path)) from None


def _line(event: Event) -> bytes:
    return codec.dumps(event, Event).encode("ascii") + b"\n"
