"""What the stages share: the settings, the report, and child processes that end on time."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cost_model.points import Point
from benchmarks.gpu_run.kernels import ROOT, Kernel
from benchmarks.gpu_run.record import Report, TimedProgram, summarise
from teco.records import codec
from teco.records.errors import InputError
from teco.records.jobs.protocol import DeviceChoice

REPORT_FILE, RUNS_FILE, PROGRAMS_FILE = "gpu_run.json", "runs.tar.gz", "estimated_runs.jsonl.gz"
RECORDED_H100 = Path(__file__).with_name("h100")  # the output of one H100 SXM
_MOST_TEXT = 2000


@dataclass(frozen=True)
class Ended:
    status: int | None  # None: it ran out of time
    output: str
    errors: str

    def problem(self) -> str:
        how = "out of time" if self.status is None else f"exit status {self.status}"
        return f"{how}: {(self.errors + self.output).strip()[-_MOST_TEXT:]}".removesuffix(": ")


@dataclass
class Run:
    report: Report
    device: DeviceChoice
    kernels: Sequence[Kernel]
    folder: Path  # of their files
    trials: int
    out: Path
    scratch: Path
    interrupted: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def updating(self) -> Iterator[Report]:
        """The file is whole and up to date whenever the run is killed."""
        with self._lock:
            yield self.report
            self.report.summary = summarise(self.report.timing, self.report.kernels)
            draft = self.out / f"{REPORT_FILE}.part"
            text = json.dumps(codec.encode(self.report), indent=1)
            for folder, name in ((self.scratch, "SCRATCH"), (ROOT, "TECO"), (Path.home(), "~")):  # fit for a fixture
                text = text.replace(f"{folder}/", f"{name}/").replace(f'"{folder}"', f'"{name}"')
            draft.write_text(text)
            draft.replace(self.out / REPORT_FILE)

    @contextlib.contextmanager
    def kept_folder(self, name: str) -> Iterator[Path]:
        """For one optimise run, which joins the archive when it ends. A stopped run's journal has its trials too."""
        folder, runs = self.new_folder() / name, self.scratch / "runs"
        folder.mkdir()
        yield folder
        with self._lock:
            if not runs.exists() and (self.out / RUNS_FILE).exists():
                shutil.unpack_archive(self.out / RUNS_FILE, runs, filter="data")
            shutil.rmtree(runs / name, ignore_errors=True)
            shutil.copytree(folder, runs / name)
            Path(shutil.make_archive(str(self.out / "draft"), "gztar", runs)).replace(self.out / RUNS_FILE)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def python(self, arguments: Sequence[object], cwd: Path, deadline: float, **variables: str) -> Ended:
        """`deadline` is a reading of time.monotonic()."""
        if self._is_over(deadline):
            return Ended(None, "", "it never started")
        logs = self.new_folder()
        with (logs / "out").open("wb") as output, (logs / "err").open("wb") as errors:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=cwd,
                env=_environment(variables),
                process_group=0,
            )
        while (status := process.poll()) is None and not self._is_over(deadline):
            time.sleep(0.1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a worker ends its jobs once its parent is gone
        process.wait()
        return Ended(status, *((logs / name).read_text(errors="replace") for name in ("out", "err")))

    def _is_over(self, deadline: float) -> bool:
        return time.monotonic() >= deadline or self.interrupted.is_set()


def read_saved(folder: Path) -> Report:
    try:
        return codec.loads(Report, (folder / REPORT_FILE).read_bytes())
    except (OSError, codec.DecodeError) as error:
        raise InputError(f"{folder / REPORT_FILE} cannot be read: {error}") from None


def read_programs(folder: Path) -> list[TimedProgram]:
    if not (folder / PROGRAMS_FILE).exists():
        return []
    try:
        with gzip.open(folder / PROGRAMS_FILE) as lines:
            return [codec.loads(TimedProgram, line) for line in lines]
    except (OSError, EOFError, zlib.error, codec.DecodeError) as error:
        raise InputError(f"{folder / PROGRAMS_FILE} cannot be read: {error}") from None


def append_program(folder: Path, program: TimedProgram) -> None:
    """Each is compressed alone, so the file stays whole if the run is killed."""
    with (folder / PROGRAMS_FILE).open("ab") as file:
        file.write(gzip.compress(f"{codec.dumps(program)}\n".encode()))


def measured_points(folder: Path) -> list[Point]:
    """One for each config that the autotuner timed, and for each case of each program of the estimated runs."""
    configs = [
        Point(name, config, ms, (each.estimates.config_work[config],))
        for name, each in read_saved(folder).kernels.items()
        if each.estimates and each.autotune and each.autotune.timing == "measured" and each.autotune.speedup()
        for config, ms in each.autotune.config_ms.items()
        if config in each.estimates.config_work
    ]
    return configs + [point for each in read_programs(folder) for point in each.points if not point.failure]


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The checkout need not be installed. The user's settings could name a model, another GPU or a store."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TECO_") or name == "TECO_NCU"}
    entries = [ROOT, *(Path(entry).resolve() for entry in kept.get("PYTHONPATH", "").split(os.pathsep) if entry)]
    return {**kept, "PYTHONPATH": os.pathsep.join(map(str, entries)), **variables}
