"""What `teco report` and `teco runs` return. Fields may be added but never renamed."""

from dataclasses import dataclass
from typing import Literal

from teco.records.timing import Timing

ReportFormat = Literal["html", "markdown"]


@dataclass(frozen=True)
class ReportResult:
    format: ReportFormat
    kind: Literal["run", "bench"]
    source: str  # the journal, or bench.json
    timing: Timing
    speedup: float | None  # None while there is no result
    run_id: str | None = None
    path: str | None = None  # the file that was written
    text: str | None = None  # the report itself, where it went to no file


@dataclass(frozen=True)
class ListedRun:
    run_id: str
    time: str
    kind: Literal["optimize", "experiment"]
    status: Literal["finished", "interrupted"]
    file: str
    target: str
    gpu: str
    timing: Timing
    speedup: float | None  # None while there is no result
    model: str | None
    journal: str | None
    latest: bool  # `latest` names it


@dataclass(frozen=True)
class RunList:
    runs: tuple[ListedRun, ...]  # the newest first
    knowledge: str
    more: bool = False  # the limit left some out
