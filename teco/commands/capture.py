"""`teco capture`: records a program's calls, writes them as a spec, and checks the original with it."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from teco.evaluation.opening import EvaluatorSetup
from teco.evaluation.runner.pool import WorkerPool
from teco.hardware.gpus import DEFAULT_GPU
from teco.orchestration.specs.trial import first_sound, next_command
from teco.records.errors import InputError
from teco.records.results.capture import GeneratedWorkload, RecordedCase
from teco.workload.recorded.recording import nothing_recorded, parse_watch, record
from teco.workload.recorded.sizes import Freedom
from teco.workload.recorded.spec import SIDE_SUFFIX, write_spec
from teco.workload.saving import free_name, require_free, save, shown, spec_home
from teco.workload.unfilled import unfilled_lines


@dataclass(frozen=True)
class CaptureSettings:
    output: Path | None = None
    force: bool = False
    max_calls: int | None = None
    max_cases: int = 6
    gpu: str | None = None
    python: str | None = None  # None: the Python that ran the function
    quiet: bool = False  # the command's stdout goes to stderr


def capture(
    function: str,
    command: Sequence[str],
    settings: CaptureSettings,
    on_status: Callable[[str], None] = lambda text: None,
    pool: WorkerPool | None = None,
) -> GeneratedWorkload:
    watch = dataclasses.replace(parse_watch(function), virtual_gpu=settings.gpu or DEFAULT_GPU.name)
    if settings.output:
        require_free(settings.output, lambda spec: spec.with_suffix(SIDE_SUFFIX), force=settings.force)
    if settings.python and not shutil.which(settings.python):
        raise InputError(f"--python {settings.python}: no such executable")
    with tempfile.TemporaryDirectory(prefix="teco-capture-", ignore_cleanup_errors=True) as folder:
        recording = record(watch, command, Path(folder).resolve(), max_calls=settings.max_calls, quiet=settings.quiet)
        if recording.definition is None or not recording.counts:
            raise nothing_recorded(watch, recording)
        file = Path(recording.definition.file)
        usual = spec_home(file, Path.cwd())
        path = (settings.output or (usual if settings.force else free_name(usual, SIDE_SUFFIX))).resolve()
        if path == file:
            raise InputError(f"{shown(path)} is the kernel file; name another with --output")
        side = path.with_suffix(SIDE_SUFFIX)
        specs = {
            (spec := write_spec(recording, settings.max_cases, freedom, side.name)).source: spec
            for freedom in get_args(Freedom)
        }
    first = next(iter(specs.values()))
    if first.side_file:
        save(side, first.side_file)
    on_status(f"recorded {recording.counts.total():,} calls; trying {shown(path)} on the original")
    python = settings.python or recording.other_python()
    setup = EvaluatorSetup(file, path, settings.gpu, python)
    (source,), trial = first_sound(setup, [path], [(source,) for source in specs], pool)
    notes = list(specs[source].notes)
    if settings.output is None and path != usual.resolve():
        notes.append(f"{shown(usual)} exists and was left as it is; --force replaces it")
    labels = {item.case.index: item.case.label for item in trial.workload.cases} if trial.workload else {}
    return GeneratedWorkload(
        file=str(file),
        spec=str(path),
        target=recording.definition.name,
        verdict=trial.verdict,
        reasons=trial.reasons,
        next_command=next_command(setup),
        notes=tuple(notes),
        cases=tuple(RecordedCase(labels.get(i, f"case {i + 1}"), n) for i, n in enumerate(first.counts)),
        side_file=str(side) if first.side_file else None,
        unfilled=bool(unfilled_lines(source)),
    )
