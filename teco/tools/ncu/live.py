"""Profiles one warmed call under ncu. Whatever goes wrong, the run goes on without its counters."""

import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from teco.evaluation.harness import Harness
from teco.evaluation.runner.pool import JobOutcome
from teco.records.errors import TecoError, UncheckableError
from teco.records.jobs.protocol import SingleCallJob
from teco.records.text import one_line
from teco.records.workload import Case, Mode
from teco.tools.ncu.counters import CaseCounters
from teco.tools.ncu.program import complaint, find_ncu
from teco.tools.ncu.report import read_report

LIGHT_SECTIONS = ("LaunchStats", "Occupancy", "SpeedOfLight", "ComputeWorkloadAnalysis", "WarpStateStats")
_MOST_LAUNCHES = 64  # the full set replays each about forty times
_FULL_SECONDS, _LIGHT_SECONDS = 600.0, 180.0
_MOST_FAILURES = 3  # in a row, before ncu is not tried again

# What ncu prints when no profile can succeed on this machine, and the fix.
_PERMANENT_ERRORS = {
    "ERR_NVGPUCTRPERM": (
        "ncu may not read this GPU's counters (ERR_NVGPUCTRPERM). Run as root, in a container with "
        "--cap-add SYS_ADMIN, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0. "
        "Many rented GPUs allow none of these."
    ),
    "driver resource was unavailable": (
        "Another tool holds this GPU's counters, so ncu cannot read them. Pause it (`dcgmi profile --pause` for DCGM)."
    ),
    "(?i)cuda driver|libcuda|stub libr|not supported|ERR_NVGPU": (
        "ncu does not work with this GPU or its driver: {complaint}. "
        "Set TECO_NCU to a version of Nsight Compute that supports both."
    ),
}


def command_line(ncu: str, report: Path, *, light: bool) -> list[str]:
    """What goes before the profiled program."""
    sections = [word for name in LIGHT_SECTIONS for word in ("--section", name)] if light else ["--set", "full"]
    return [
        ncu,
        *sections,
        *("--profile-from-start", "off"),
        *("--clock-control", "none"),
        *("--launch-count", str(_MOST_LAUNCHES)),
        *("--export", str(report).replace("%", "%%")),  # ncu expands macros such as %p
        "--force-overwrite",
    ]


class Ncu:
    """Profiles calls under Nsight Compute, and gives up after a few failures in a row."""

    def __init__(self, harness: Harness, mode: Mode, folder: Path, on_note: Callable[[str], None]) -> None:
        self._harness, self._mode, self._folder, self._on_note = harness, mode, folder, on_note
        self._lock = threading.Lock()
        self._tries_left = _MOST_FAILURES
        self._explained: set[str] = set()

    def profile(self, source: str | None, case: Case, name: str, *, light: bool = False) -> CaseCounters | None:
        """None for the source means the original. The report is kept as NAME.ncu-rep."""
        if not self._harness.device.real:
            return None
        with self._lock:
            if not self._tries_left:
                return None
            try:
                counters = self._profile(source, case, name, light)
            except (TecoError, OSError) as error:
                self._tries_left = 0 if isinstance(error, UncheckableError) else self._tries_left - 1
                note = f"{str(error).rstrip('.')}. The diagnosis uses the compiled code instead."
                self._note_once(type(error).__name__, note)
                return None
            self._tries_left = _MOST_FAILURES
            return counters

    def _profile(self, source: str | None, case: Case, name: str, light: bool) -> CaseCounters:
        report = self._harness.pool.new_folder() / "call.ncu-rep"
        wrapper = command_line(find_ncu(), report, light=light)
        job = SingleCallJob(self._harness.subject(source, real=True), case, self._mode)
        seconds = _LIGHT_SECONDS if light else _FULL_SECONDS
        outcome, status, output = self._harness.with_device(lambda on: on.run_wrapped(job, wrapper, seconds=seconds))
        if status or outcome.fault or not report.exists():
            raise _failure(case, outcome, output)
        kept = self._folder / (re.sub(r"[^\w.-]", "_", name) + ".ncu-rep")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            report = Path(shutil.move(report, kept))
        except OSError as error:
            self._note_once("keeping", f"ncu's reports cannot be kept in {self._folder}: {error.strerror}.")
        return read_report(report)

    def _note_once(self, topic: str, note: str) -> None:
        if topic not in self._explained:
            self._explained.add(topic)
            self._on_note(note)


def _failure(case: Case, outcome: JobOutcome, output: str) -> TecoError:
    errors = "\n".join(line for line in output.splitlines() if line.startswith("==ERROR=="))
    for pattern, note in _PERMANENT_ERRORS.items():
        if re.search(pattern, errors):
            return UncheckableError(note.format(complaint=complaint(errors)))
    reason = complaint(output)
    if outcome.fault and (outcome.fault.kind != "crash" or not output):
        reason = one_line(outcome.fault.message).rstrip(".")
    return TecoError(
        f"ncu could not profile {case.label}: {reason}. It replays each kernel many times from a copy of the "
        "GPU's memory, so try a smaller case, or set TECO_NCU to another version."
    )
