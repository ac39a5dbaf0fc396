import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.text import Text

from teco.records.results.bench import BenchEntry, BenchResult
from teco.records.run.journal import Event
from teco.records.run.state import RunState
from teco.records.text import one_line
from teco.report.bench import in_words
from teco.report.live import LiveDisplay


@dataclass
class _FileObserver:
    """The Observer of one file's run."""

    say: Callable[[str], None]
    doing: str = "starting"

    def status(self, text: str) -> None:
        if text != self.doing:
            self.say(text)
        self.doing = text

    def event(self, event: Event, state: RunState) -> None:
        pass

    def agent_step(self, text: str) -> None:
        self.say(f"model: {text}")


class BenchProgress(LiveDisplay):
    """A bench's progress: a line for each finished file, and on a terminal what the others are doing."""

    def __init__(self, console: Console, *, verbose: bool = False) -> None:
        self._verbose = verbose
        self._running: dict[str, _FileObserver] = {}
        self._summary = "starting the worker"
        super().__init__(console)

    def note(self, text: str) -> None:
        self._console.print(f"[{time.monotonic() - self._began:5.0f} s] {one_line(text, 700)}", soft_wrap=True)

    def planned(self, result: BenchResult) -> None:
        self._summary = f"{_count(result)} done"
        self.note(f"{self._summary}; times are {result.timing}, for {result.gpu}; results go to {result.folder}")
        if result.skipped:
            self.note(f"skipped {len(result.skipped)} without a kernel, such as {result.skipped[0]}")

    @contextlib.contextmanager
    def watching(self, entry: BenchEntry) -> Iterator[_FileObserver]:
        if not self._is_live:
            self.note(f"{entry.name}: started")
        self._running[entry.name] = _FileObserver(
            lambda text: self.note(f"{entry.name}: {text}") if self._verbose else None
        )
        try:
            yield self._running[entry.name]
        finally:
            del self._running[entry.name]

    def finished(self, entry: BenchEntry, result: BenchResult) -> None:
        self._summary = f"{_count(result)} done, {result.speedup:.2f}x {result.timing} so far"
        outcome = f"failed: {entry.reason}" if entry.reason else f"{entry.speedup:.2f}x {result.timing}"
        self.note(f"{_count(result)} {entry.name}: {outcome}")

    def stopping(self) -> None:
        self._live.stop()
        if self._running:
            self.note("stopping: waiting for model calls in progress (Ctrl-C again exits now)")

    def _render(self) -> RenderableType:
        self._spinner.update(text=Text(f"{self._summary} ({in_words(time.monotonic() - self._began)})"))
        lines = [one_line(f"{name}: {observer.doing}") for name, observer in self._running.copy().items()]
        return Group(self._spinner, *(Text(f"  {line}", "dim", overflow="ellipsis", no_wrap=True) for line in lines))


def _count(result: BenchResult) -> str:
    return f"{len(result.entries) - result.pending}/{len(result.entries)}"
