"""The state of a run. It changes only by an event, which is in the journal before anything acts on it."""

import os
import threading
from pathlib import Path
from typing import Protocol

import filelock

from teco.records import codec
from teco.records.errors import InputError
from teco.records.run.journal import Event, Noted, Started, read_journal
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
        self._owner = filelock.FileLock(path.with_name(f".{path.name}.lock"), thread_local=False)
        try:
            self._owner.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"the run in {path} is still going on") from None
        if started:
            self._append(started)
        super().__init__(read_journal(path))
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)  # a kill may have left half a line
        observer.event(self.started, self)

    def record(self, event: Event) -> None:
        with self._lock:
            self._append(event)
            self.apply(event)
            self.observer.event(event, self)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.record(Noted(text))

    def close(self) -> None:
        Path(self._owner.lock_file).unlink(missing_ok=True)
        self._owner.release()

    def _append(self, event: Event) -> None:
        with self.path.open("a", encoding="ascii") as journal:
            journal.write(codec.dumps(event, Event) + "\n")
