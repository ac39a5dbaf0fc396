"""Puts this process under confinement, to run a job or a command."""

import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from teco.records import codec
from teco.records.jobs.confinement import ConfinedCommand
from teco.records.jobs.probe import Effect
from teco.records.jobs.protocol import TEMPORARY_FOLDER, CompareJob, Job, confinement_of, projects_of
from teco.worker.confinement import linux
from teco.worker.confinement.rules import FileRules, make_caches
from teco.worker.confinement.watch import AccessWatch


def confine_job(job: Job, directory: Path, *, is_profiled: bool) -> AccessWatch | None:
    """A job that `is_profiled` has a tool's library in its process, which needs the right to read counters."""
    if (confinement := confinement_of(job)) is None:
        return None
    _make_folders(directory)  # for the original too, or its compiler's temporary files would be learned
    rules = FileRules(directory, projects_of(job), confinement, _tensor_files(job))
    if confinement.mode == "enforce":
        _enter(rules, is_profiled=is_profiled)
    return AccessWatch(rules, confinement)


def run_confined(request: Path) -> NoReturn:
    command = codec.loads(ConfinedCommand, request.read_bytes())
    _make_folders(Path(command.folder))
    # Any process that the command starts may use CUDA, which writes to that process's own part of /proc.
    confinement = dataclasses.replace(command.confinement, writable=(*command.confinement.writable, "/proc"))
    _enter(FileRules(Path(command.folder), command.projects, confinement), is_profiled=False)
    os.execvp(command.words[0], command.words)


def _make_folders(directory: Path) -> None:
    make_caches()
    (directory / TEMPORARY_FOLDER).mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(directory / TEMPORARY_FOLDER)


def _enter(rules: FileRules, *, is_profiled: bool) -> None:
    sys.dont_write_bytecode = True
    if not is_profiled:
        linux.drop_profiling_rights()
    linux.restrict(rules.readable(), rules.writable())


def _tensor_files(job: Job) -> list[str]:
    pairings = job.pairings if isinstance(job, CompareJob) else ()
    return [each.file for pairing in pairings for each in vars(pairing).values() if isinstance(each, Effect)]
