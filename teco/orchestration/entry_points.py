"""A file with several entry points: a run for each, and then one module and one patch for them all."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from teco.dispatch.plan import ORIGINAL, DispatchPlan
from teco.orchestration.budget import SHARE_FOR_JOINING
from teco.orchestration.entry_folders import entry_folder, journals_with
from teco.orchestration.finishing.file_change import FileChange, check_module
from teco.orchestration.finishing.tables import FinishedEntry, is_table_note
from teco.orchestration.opening import reopened_run
from teco.orchestration.run import CompletedRun, Services
from teco.orchestration.specs.drafting import new_run_with_spec
from teco.records.errors import Interrupted, TecoError
from teco.records.results import OptimizedCase, OptimizeResult
from teco.records.run.journal import JOURNAL_SUFFIX, RunSettings
from teco.records.run.model_calls import Usage
from teco.records.timing import geometric_mean


def with_every_entry(around: Services) -> Services:
    return dataclasses.replace(around, every_entry=True)


def optimize_other_entries(first: CompletedRun, around: Services) -> OptimizeResult:
    """Returns the result for the whole file."""
    workload, runs, notes = first.evaluator.workload, [first], []
    others = [
        name for name in dict.fromkeys(first.settings.targets or workload.entries) if name != workload.target.name
    ]

    journal = Path(first.result.journal)
    if (whole := journals_with(journal)[0]) != journal:
        run_id = whole.name.removesuffix(JOURNAL_SUFFIX)
        notes.append(f"this is one entry point of several. For them all: teco optimize --resume {run_id}")

    recording = first.evaluator.recorded.recording if first.evaluator.recorded else None
    around = dataclasses.replace(
        around, pool=first.evaluator.harness.pool, recording=recording, spending=first.spending
    )
    for number, name in enumerate(others, 1):
        left = _what_is_left(first.settings, name, runs)
        if runs[-1].result.interrupted or (left.max_minutes or 0.0) < 1 <= (first.settings.max_minutes or 0.0):
            notes.append(f"{name} was not reached")
            continue
        around.observer.status(f"going on to {name}")
        try:
            later = len(others) - number
            runs.append(_run_entry(name, first, left, dataclasses.replace(around, later_entries=later)))
        except Interrupted:
            raise Interrupted(f"interrupted. To resume: teco optimize --resume {first.result.run_id}") from None
        except TecoError as error:
            notes.append(f"{name} is left as it is: {error}")
    result = _together(runs, around) if len(runs) > 1 else first.result
    return dataclasses.replace(result, notes=(*result.notes, *notes))


def _run_entry(name: str, first: CompletedRun, settings: RunSettings, around: Services) -> CompletedRun:
    folder = entry_folder(Path(first.result.journal), name)
    file = Path(first.evaluator.workload.file)
    if any(folder.glob(f"*{JOURNAL_SUFFIX}")):
        opening = reopened_run(str(folder), lambda _: settings, around, file)
    else:
        opening = new_run_with_spec(file, settings, around, folder)
    with opening as run:
        return run.search_and_finish()


def _what_is_left(settings: RunSettings, name: str, runs: Sequence[CompletedRun]) -> RunSettings:
    """For this entry point and those after it. The first run's `spending` keeps the other limits."""
    spent, limit = sum(run.result.seconds for run in runs) / 60, settings.max_minutes
    left = max((limit or 0.0) * (1 - SHARE_FOR_JOINING) - spent, 0.0)
    return dataclasses.replace(settings, targets=(name,), max_minutes=limit and left)


def _together(runs: Sequence[CompletedRun], around: Services) -> OptimizeResult:
    first, notes = runs[0], list[str]()
    runs, included = list(runs), list[CompletedRun]()
    has_gain = any(run.result.speedup > 1 for run in runs)  # then a Triton version that loses to torch stays out
    wanted = [
        run for run in runs if run.plan.variants and (run.result.speedup > 1 or not (run.result.torch and has_gain))
    ]
    for position, run in [(runs.index(run), run) for run in wanted]:
        around.observer.status(f"checking the module with {run.result.target}")
        # Alone, it is the module that its own run has checked.
        problem = _problem([*included, run]) if included else None
        if problem and run.plan.edited:  # two entry points cannot both edit a function that they share
            run = runs[position] = dataclasses.replace(run, plan=run.plan.as_copies())
            problem = _problem([*included, run])
        if problem:
            notes.append(f"{run.result.target} is left out, as the joint module did not pass: {problem}")
        else:
            included.append(run)
    if included:
        notes += [f"{run.result.target} has no gain. {run.result.reason}" for run in runs if run.result.reason]
    entries = [
        FinishedEntry(run.evaluator, run.plan if run in included else DispatchPlan(), run.result.cases) for run in runs
    ]
    emitted, folder = included or [first], Path(first.result.journal).parent
    evaluators = [run.evaluator for run in emitted]
    files = _change(emitted).write(
        folder, "all_optimized", notes.append, evaluators, entries=entries, has_gain=has_gain
    )
    notes += files.table_notes
    results = [run.result if run in included else _without_gains(run.result) for run in runs]
    in_triton = all(case.strategy != ORIGINAL for result in results for case in result.cases)
    weights = [sum(case.weight for case in run.evaluator.workload.cases) for run in runs]
    return dataclasses.replace(
        first.result,
        module=files.module,
        test=files.test,
        patch=files.patch,
        configs=files.configs,
        patched_tables=files.patched_tables,
        patch_root=files.patch_root,
        speedup=geometric_mean([result.speedup for result in results], weights),
        tuning_speedup=geometric_mean([result.tuning_speedup for result in results], weights),
        cases=tuple(dataclasses.replace(c, case=f"{each.target}: {c.case}") for each in results for c in each.cases),
        stopped=next((result.stopped for result in results if result.stopped), None),
        interrupted=any(result.interrupted for result in results),
        not_checked=_distinct(text for result in results for text in result.not_checked),
        notes=_distinct([*(text for result in results for text in result.notes if not is_table_note(text)), *notes]),
        findings_before=tuple(finding for result in results for finding in result.findings_before),
        findings_after=tuple(finding for result in results for finding in result.findings_after),
        lessons=_distinct(path for result in results for path in result.lessons),
        usage=_usage(runs),
        trials=sum(result.trials for result in results),
        seconds=sum(result.seconds for result in results),
        entry_runs=tuple(result.run_id for result in results),
        reason=None if included and has_gain else " ".join(f"{result.target}: {result.reason}" for result in results),
        served=tuple(f"{result.target}: {text}" for result in results for text in result.served),
        not_served=tuple(f"{result.target}: {text}" for result in results for text in result.not_served),
        torch=first.result.torch and dataclasses.replace(first.result.torch, launches_triton=in_triton),
    )


def _problem(runs: Sequence[CompletedRun]) -> str | None:
    return check_module([(run.evaluator, run.plan) for run in runs]).problem


def _change(runs: Sequence[CompletedRun]) -> FileChange:
    return FileChange(runs[0].evaluator, [(run.evaluator.workload, run.plan) for run in runs])


def _without_gains(result: OptimizeResult) -> OptimizeResult:
    cases = tuple(OptimizedCase(case.case, case.baseline_ms, case.baseline_ms, ORIGINAL) for case in result.cases)
    return dataclasses.replace(
        result,
        speedup=1.0,
        tuning_speedup=1.0,
        cases=cases,
        findings_after=result.findings_before,
        configs=None,
        served=(),
        not_served=("every call, as the joint module did not pass",) if result.speedup > 1 else result.not_served,
    )


def _usage(runs: Sequence[CompletedRun]) -> Usage:
    return sum((run.result.usage for run in runs), Usage())


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))
