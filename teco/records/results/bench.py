"""What `teco bench` returns, and keeps in bench.json. Fields may be added but never renamed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from teco.records import codec
from teco.records.errors import InputError
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Usage
from teco.records.timing import Timing

BENCH_VERSION = 1
BENCH_FILE, BENCH_TABLE = "bench.json", "bench.csv"


@dataclass(frozen=True)
class BenchEntry:
    """One kernel file."""

    name: str  # the shortest end of its path that no other entry has
    file: str
    spec: str | None = None
    status: Literal["improved", "unchanged", "failed", "pending"] = "pending"
    speedup: float = 1.0
    strategies: tuple[str, ...] = ()  # those that the module uses
    reason: str | None = None  # why it failed, in one line
    stopped: str | None = None  # why its search ended early
    run_id: str | None = None
    journal: str | None = None  # None if it failed before its search began
    module: str | None = None
    trials: int = 0
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    why_unchanged: str | None = None  # its run's `reason`
    # For PyTorch code, whether its module is a checked Triton version. A benchmark problem that failed has False.
    correct: bool | None = None
    meets_suite_tolerance: bool | None = None
    solution: str | None = None


@dataclass(frozen=True)
class BenchResult:
    timing: Timing
    gpu: str
    speedup: float  # the geometric mean over all but the pending, with failures as 1.0
    share_improved: float  # of the same files
    improved: int
    failed: int
    pending: int
    usage: Usage
    seconds: float  # wall time, summed over resumes
    entries: tuple[BenchEntry, ...]
    folder: str
    paths: tuple[str, ...]  # as they were named
    settings: RunSettings
    knowledge: str  # the store
    skipped: tuple[str, ...] = ()  # Python files that hold no kernel
    estimate_error: str | None = None
    format_version: int = BENCH_VERSION
    # Of the finished entries whose `correct` is set.
    share_correct: float | None = None
    share_faster: float | None = None


def read_bench(path: Path) -> BenchResult:
    """Reads bench.json, given it or its folder. The entries' paths are updated if the folder has moved."""
    file = path / BENCH_FILE if path.is_dir() else path
    try:
        result = codec.loads(BenchResult, file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {(error.strerror or '').lower()}") from None
    except codec.DecodeError as error:
        raise InputError(f"{file} is not the result of a bench: {error}") from None
    if result.format_version > BENCH_VERSION:
        raise InputError(f"{file} was written by a newer TECO; upgrade to read it")
    folder = file.parent.resolve()
    return replace(result, folder=str(folder), entries=tuple(located(entry, folder) for entry in result.entries))


def located(entry: BenchEntry, folder: Path) -> BenchEntry:
    """The entry with its paths moved under `folder`. Each run has its own folder directly below that."""
    paths = (entry.journal, entry.module, entry.solution)
    journal, module, solution = (str(folder.joinpath(*Path(old).parts[-2:])) if old else None for old in paths)
    return replace(entry, journal=journal, module=module, solution=solution)
