"""Runs the user's command with the recorder inside, and reads what it wrote."""

import contextlib
import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from teco.records import codec
from teco.records.errors import InputError, TecoError
from teco.records.files import read_tail
from teco.records.jobs.recording import LOG_FILE, PLAN_FILE, LogEntry, RecordedCall, RecordingPlan
from teco.records.text import gist, one_line
from teco.workload.recorded.processes import process_tree

_WORKER = Path(__file__).resolve().parents[2] / "worker"
_OUTPUT_FILE = "output.log"
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10.0
QUIET_SECONDS = 60  # after so long without a new kind of call, a command that runs only to be recorded is ended


@dataclass
class Recording:
    """The calls that the recorder has logged."""

    folder: Path  # holds the tensors' contents
    definition: LogEntry | None = None
    calls: dict[str, RecordedCall] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    crowded: bool = False  # an integer argument took too many values to tell calls apart
    problems: Counter[str] = field(default_factory=Counter)
    status: int = 0  # the command's
    stopped: bool = False  # by --max-calls or Ctrl-C
    was_reached: bool = False  # some process of the command has started the recorder
    is_underway: bool = False  # the latest line says that a call has begun
    fell_quiet: bool = False  # it was stopped after QUIET_SECONDS without a new kind of call
    failures: Counter[str] = field(default_factory=Counter)
    namesake: str = ""  # a different copy of the file, which the command loaded
    last_output: str = ""  # of a command whose output was hidden

    def functions(self) -> list[str]:
        """The functions that were called: benchmarked ones first, and then by their number of distinct calls."""
        counts = Counter(call.function for call in self.calls.values())
        timed = {call.function for call in self.calls.values() if call.point is not None}
        return sorted(counts, key=lambda name: (name not in timed, -counts[name]))

    def of(self, function: str) -> "Recording":
        assert self.definition is not None
        calls = {key: call for key, call in self.calls.items() if call.function == function}
        counts = Counter({key: self.counts[key] for key in calls})
        definition = dataclasses.replace(self.definition, name=function)
        return dataclasses.replace(self, definition=definition, calls=calls, counts=counts)

    def other_python(self) -> str | None:
        """The command's Python, if it is not ours. Folders are compared, as a venv's python is only a link."""
        python = self.definition.python if self.definition else ""
        return python if python and Path(python).parent != Path(sys.executable).parent else None

    def read_on(self, log: BinaryIO) -> None:
        while (line := log.readline()).endswith(b"\n"):
            with contextlib.suppress(codec.DecodeError):  # a process may be killed as it writes
                self._add(codec.loads(LogEntry, line))
        log.seek(-len(line), os.SEEK_CUR)

    def _add(self, entry: LogEntry) -> None:
        self.was_reached, self.is_underway = True, entry.is_underway
        if entry.call:
            self.calls.setdefault(entry.key, entry.call)
        if entry.key in self.calls:
            self.counts[entry.key] += 1
            self.crowded |= entry.crowded
        elif entry.problem:
            self.problems[entry.problem] += 1
        elif entry.failure:
            self.failures[entry.failure] += 1
        elif entry.namesake:
            self.namesake = entry.namesake
        elif entry.file:
            self.definition = self.definition or entry


def parse_watch(text: str) -> RecordingPlan:
    place, _, name = text.rpartition(":")
    if not place or name.count(".") > 1 or not all(map(str.isidentifier, name.split("."))):
        raise InputError(
            f"name the function as pkg.module:function, file.py:function or module:Class.apply, not {text!r}"
        )
    if not place.lower().endswith(".py") and all(map(str.isidentifier, place.split("."))):
        return RecordingPlan(name, module=place)
    if not Path(place).is_file():
        raise InputError(f"cannot read {place}: no such file")
    return RecordingPlan(name, file=str(Path(place).resolve()))


def read_recording(folder: Path) -> Recording:
    recording = Recording(folder)
    with (folder / LOG_FILE).open("a+b") as log:
        log.seek(0)
        recording.read_on(log)
    return recording


def record(
    watch: RecordingPlan,
    command: Sequence[str],
    folder: Path,
    *,
    max_calls: int | None,
    quiet: bool,
    seconds: float = math.inf,
) -> Recording:
    """Runs the command. It keeps the terminal, unless its timing is skipped. If `quiet`, it prints to stderr."""
    shutil.copytree(_WORKER / "recorder", folder / "sitecustomize", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / PLAN_FILE).write_text(codec.dumps(dataclasses.replace(watch, boot_file=str(_WORKER / "boot.py"))))
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    recording = Recording(folder)
    try:
        if watch.skips_timing:
            with (folder / _OUTPUT_FILE).open("wb") as output:
                environment |= {"TORCH_COMPILE_DISABLE": "1"}  # calls inside a graph would not be seen
                process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
        else:
            process = subprocess.Popen(command, env=environment, stdout=sys.stderr.fileno() if quiet else None)
    except OSError as error:
        is_quoted = len(command) == 1 and " " in command[0]
        advice = ". Give the command as separate words, without quotes around it" if is_quoted else ""
        raise InputError(f"cannot run {command[0]}: {(error.strerror or '').lower()}{advice}") from None
    with (folder / LOG_FILE).open("a+b") as log:
        log.seek(0)
        began = last_new_call = time.monotonic()
        try:
            while not _ends_within(process, _POLL_SECONDS):
                known = len(recording.calls)
                recording.read_on(log)
                if len(recording.calls) > known or not known or recording.is_underway:
                    last_new_call = time.monotonic()
                recording.fell_quiet = watch.skips_timing and time.monotonic() - last_new_call > QUIET_SECONDS
                has_enough = max_calls and recording.counts.total() >= max_calls
                if recording.fell_quiet or has_enough or time.monotonic() - began > seconds:
                    recording.stopped = True
                    break
        except KeyboardInterrupt:  # the terminal has told the command too, which may want to save its work
            recording.stopped = True
            with contextlib.suppress(KeyboardInterrupt):
                if not _ends_within(process, 1.0):
                    print("teco: waiting for the command to end; Ctrl-C again stops it, and leaves", file=sys.stderr)
                    process.wait()
        finally:
            _stop(process)
        recording.read_on(log)
    recording.status = process.returncode
    if watch.skips_timing:
        last_lines = read_tail(folder / _OUTPUT_FILE, 4096).splitlines()[-3:]
        recording.last_output = one_line(" | ".join(filter(str.strip, last_lines)), 400)
    return recording


def nothing_recorded(watch: RecordingPlan, recording: Recording) -> TecoError:
    """The error that says why no call was recorded."""
    place = watch.module or watch.file
    what = watch.name or f"a function of {Path(place).name}"
    printed = f", after printing: {recording.last_output}" if recording.last_output else "."
    has_outcome = recording.status or recording.last_output
    ended = f" The command ended with status {recording.status}{printed}" if has_outcome else ""
    if causes := recording.problems or recording.failures:
        return InputError(f"cannot record a call of {what}: {gist(causes.most_common(1)[0][0], 600)}.{ended}")
    if recording.definition and watch.entries:
        entries = one_line(", ".join(watch.entries))
        lack = "took a tensor" if watch.in_torch else "launched a Triton kernel"
        return InputError(f"the command loads {place}, but no call of {entries} {lack}.{ended}")
    if recording.definition:
        return TecoError(
            f"{what} was never called. Calls inside torch.compile are not seen; for those, set "
            f"TORCH_COMPILE_DISABLE=1.{ended}"
        )
    if recording.namesake:
        return InputError(f"the command loads {recording.namesake}, which differs from {place}. Name that one.{ended}")
    reach = (
        " The recorder comes in through PYTHONPATH, so it does not reach `python -I`, `-E` or `-S`, a container, or a "
        "command that replaces that variable."
    )
    is_unreached = not (recording.status or recording.was_reached)
    return TecoError(f"the command never loaded {place}.{reach * is_unreached}{ended}")


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Signals each descendant too: a shell passes no signal on, and their process group is ours, for the terminal."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            for pid in process_tree(process.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            _ends_within(process, _GRACE_SECONDS)
