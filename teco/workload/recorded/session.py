"""Runs the user's command with the recorder inside, and reads what it wrote."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from teco.records import codec
from teco.records.errors import InputError
from teco.records.recording import LOG_FILE, PLAN_FILE, Entry, SeenCall, Watch

_RECORDER = Path(__file__).resolve().parents[2] / "worker" / "recorder"
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10.0


@dataclass
class Recording:
    folder: Path  # holds the tensors' contents
    definition: Entry | None = None
    calls: dict[str, SeenCall] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    crowded: bool = False  # an integer argument took too many values to tell calls apart
    problems: Counter[str] = field(default_factory=Counter)
    status: int = 0  # the command's
    stopped: bool = False  # by --max-calls or Ctrl-C

    def read_on(self, log: BinaryIO) -> None:
        while (line := log.readline()).endswith(b"\n"):
            with contextlib.suppress(codec.DecodeError):  # a process may be killed as it writes
                self._add(codec.loads(Entry, line))
        log.seek(-len(line), os.SEEK_CUR)

    def _add(self, entry: Entry) -> None:
        if entry.call:
            self.calls.setdefault(entry.key, entry.call)
        if entry.key in self.calls:
            self.counts[entry.key] += 1
            self.crowded |= entry.crowded
        elif entry.problem:
            self.problems[entry.problem] += 1
        elif entry.file:
            self.definition = self.definition or entry


def parse_watch(text: str) -> Watch:
    place, _, name = text.rpartition(":")
    if not place or name.count(".") > 1 or not all(map(str.isidentifier, name.split("."))):
        raise InputError(
            f"name the function as pkg.module:function, file.py:function or module:Class.apply, not {text!r}"
        )
    if not place.lower().endswith(".py") and all(map(str.isidentifier, place.split("."))):
        return Watch(name, module=place)
    if not Path(place).is_file():
        raise InputError(f"cannot read {place}: no such file")
    return Watch(name, file=str(Path(place).resolve()))


def record(watch: Watch, command: Sequence[str], folder: Path, *, max_calls: int | None, quiet: bool) -> Recording:
    """The command keeps the terminal. If `quiet`, what it prints goes to stderr."""
    shutil.copytree(_RECORDER, folder / "sitecustomize", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / PLAN_FILE).write_text(codec.dumps(watch))
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    recording = Recording(folder)
    try:
        process = subprocess.Popen(
            command, env=os.environ | {"PYTHONPATH": search_path}, stdout=sys.stderr.fileno() if quiet else None
        )
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {(error.strerror or '').lower()}") from None
    with (folder / LOG_FILE).open("a+b") as log:
        log.seek(0)
        try:
            while not _ends_within(process, _POLL_SECONDS):
                recording.read_on(log)
                if max_calls and recording.counts.total() >= max_calls:
                    recording.stopped = True
                    break
        except KeyboardInterrupt:  # the terminal has told the command too, which may want to save its work
            recording.stopped = True
            with contextlib.suppress(KeyboardInterrupt):
                if not _ends_within(process, 1.0):
                    print("teco: waiting for the command to end; Ctrl-C again stops it", file=sys.stderr)
                    process.wait()
        finally:
            _stop(process)
        recording.read_on(log)
    recording.status = process.returncode
    return recording


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its descendants, as a shell passes no signal on. They share our process group, to keep the terminal."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            for pid in _family(process.pid):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            _ends_within(process, _GRACE_SECONDS)


def _family(root: int) -> list[int]:
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(entry.name)] = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
    family = [root]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return family
