"""`teco optimize`, with and without --resume, and `teco confirm`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from teco.orchestration import experience
from teco.orchestration.entry_points import optimize_other_entries
from teco.orchestration.finishing.file_change import apply_result
from teco.orchestration.model_connection import ModelConnection
from teco.orchestration.opening import new_run, reopened_run, with_recorded_spec
from teco.orchestration.run import CompletedRun, Services
from teco.orchestration.specs.drafting import new_run_with_spec
from teco.records.errors import StaleRunError, TecoError
from teco.records.results import OptimizeResult
from teco.records.run.journal import RunSettings, Step, read_journal
from teco.records.run.state import RunState
from teco.workload.installed_modules import locate

__all__ = ["Services", "confirm", "optimize", "resume"]

_SHORTLIST = 3  # leaders per case that `confirm` measures, since estimates misrank close ones


def optimize(
    file: Path, settings: RunSettings, around: Services, *, out: Path | None = None, replay: str | None = None
) -> OptimizeResult:
    """With `replay`, the model's replies come from that run's journal, and no endpoint is used."""
    recorded = RunState(read_journal(experience.find_journal(replay, around.store))) if replay else None
    if recorded:
        spec, gpu = settings.spec or recorded.settings.spec, recorded.started.gpu
        settings = dataclasses.replace(recorded.settings, spec=spec, python=settings.python, gpu=gpu)
        settings = dataclasses.replace(settings, base_url=None, extra_body=None)
    file = locate(file, settings.python)
    with new_run_with_spec(file, settings, around, out, recorded) as opened:
        result = _result(opened.search_and_finish(), around)
    return _concluded(result, opened.settings, around)


def resume(
    run: str, changes: Callable[[RunSettings], RunSettings], around: Services, *, file: Path | None = None
) -> OptimizeResult:
    """Goes on from the journal, and repeats no paid call. `changes` may raise the limits or move the endpoint."""
    result, settings = _resumed(run, changes, around, file)
    return _concluded(result, settings, around)


def confirm(
    run: str,
    around: Services,
    *,
    file: Path | None = None,
    spec: Path | None = None,
    gpu: str | None = None,
    python: str | None = None,
    out: Path | None = None,
) -> OptimizeResult:
    """Measures an earlier run's shortlist, as a new run: a measurement never replaces an estimate in place."""
    earlier = RunState(read_journal(journal := experience.find_journal(run, around.store)))
    settings = RunSettings(
        spec=str(spec.resolve()) if spec else earlier.settings.spec,
        gpu=gpu,
        python=python,
        seed=earlier.settings.seed,
        allow_lower_precision=earlier.settings.allow_lower_precision,
        iterations=0,
        recall=False,
        targets=(earlier.started.workload.target.name,),
        command=earlier.settings.command,
        cuda_graph=earlier.settings.cuda_graph,
    )
    settings = with_recorded_spec(settings, earlier.started, journal)
    file = file or Path(earlier.started.workload.file)
    with new_run(file, settings, around, out, ModelConnection(settings), confirming=earlier) as opened:
        opened.known = _shortlist(earlier)
        return _result(opened.search_and_finish(), around)


def _resumed(
    run: str, changes: Callable[[RunSettings], RunSettings], around: Services, file: Path | None
) -> tuple[OptimizeResult, RunSettings]:
    with reopened_run(run, changes, around, file) as opened:
        return _result(opened.search_and_finish(), around), opened.settings


def _concluded(result: OptimizeResult, settings: RunSettings, around: Services) -> OptimizeResult:
    """Applies the patch if that is wanted, but only on verdicts about the files as they are now."""
    edited = _edited_files(result)
    if edited and around.applies and result.speedup > 1:
        finishing = dataclasses.replace(around, searches=False)
        try:
            result, _ = _resumed(result.journal, lambda _: settings, finishing, Path(result.file))
        except StaleRunError as error:
            raise StaleRunError(f"nothing was applied: {error}") from None
        if edited := _edited_files(result):
            raise TecoError(f"nothing was applied, as {edited[0]} keeps changing while the module is checked")
    if edited:
        note = f"{edited[0]} changed during the run. To check again: teco optimize --resume {result.run_id}"
        result = dataclasses.replace(result, notes=(*result.notes, note))
    if around.applies and result.speedup > 1 and not (result.patch or result.suite):
        raise TecoError(
            f"nothing was applied, as no patch could be written; `teco report {result.run_id}` says why. "
            f"The faster module is {result.module}"
        )
    return apply_result(result) if around.applies else result


def _edited_files(result: OptimizeResult) -> list[str]:
    """Since the run began. The runs of a file's other entry points began later."""
    basis = RunState(read_journal(Path(result.journal))).basis
    return basis.edited_files() if basis else []


def _result(completed: CompletedRun, around: Services) -> OptimizeResult:
    return optimize_other_entries(completed, around) if around.every_entry else completed.result


def _shortlist(run: RunState) -> list[Step]:
    entries = [entry for entry in run.leaders() if entry[1].source != run.started.workload.source]
    steps: dict[str, Step] = {}
    for case in range(len(run.baseline)):
        timed = [(time.ms, node, leader) for node, leader in entries if (time := leader.times[case])]
        for _, node, leader in sorted(timed, key=lambda entry: entry[0])[:_SHORTLIST]:
            steps.setdefault(leader.source, Step("", node.step.strategy, source=leader.source))
    return list(steps.values())
