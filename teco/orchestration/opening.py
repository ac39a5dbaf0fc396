"""Starts a run, or reopens one from its journal."""

import contextlib
import dataclasses
import re
import secrets
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.deadline import OutOfTimeError
from teco.evaluation.timing.statistics import margin_for
from teco.knowledge.schema import Recall
from teco.orchestration import experience
from teco.orchestration.budget import deadline_of, spending_of, time_limit_reason
from teco.orchestration.context import OptimizationContext
from teco.orchestration.entry_folders import journals_with
from teco.orchestration.model_connection import ModelConnection
from teco.orchestration.planners import repair_steps
from teco.orchestration.run import Run, Services, guarding_journal, worker_folders
from teco.orchestration.staleness import is_same_code, project_files, require_same_work
from teco.records.errors import InputError, TecoError, UncheckableError
from teco.records.files import require_room
from teco.records.run.basis import VerdictBasis, file_digests, versions_of
from teco.records.run.journal import (
    JOURNAL_SUFFIX,
    UNSOUND_NOTE,
    Resumed,
    RunSettings,
    Started,
    Step,
    read_journal,
)
from teco.records.run.model_calls import WITHHELD, Usage
from teco.records.run.state import RunState
from teco.source.gathering import gather
from teco.tools.diagnosis import diagnose
from teco.tools.first_version import FROM_INDUCTOR, first_versions
from teco.tools.knobs.tables.tabling import without_earlier_change
from teco.tools.ncu import CaseCounters, Ncu
from teco.workload.problems.definition import short_name
from teco.workload.recorded.spec import SIDE_SUFFIX
from teco.workload.saving import shown

DEFAULT_OUT = Path("teco-out")
_SHARE_FOR_NCU = 0.15


@contextlib.contextmanager
def new_run(
    file: Path,
    settings: RunSettings,
    around: Services,
    out: Path | None,
    link: ModelConnection,
    *,
    replayed: RunState | None = None,
    confirming: RunState | None = None,
    under: Path | None = None,
) -> Iterator[Run]:
    """Times, checks and diagnoses the original, recalls what the store knows, and starts the journal.

    The results go to `out`, or else to a folder of their own `under` another.
    """
    began, stem = time.monotonic(), short_name(file)
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_]', '', stem)[:40]}-{secrets.token_hex(2)}"
    folder = (out or (under or DEFAULT_OUT) / run_id).resolve()
    journal = folder / f"{run_id}{JOURNAL_SUFFIX}"
    with _opened(file, settings, around, link, confirming, journal, began, needs_gpu=bool(confirming)) as opened:
        evaluator, basis = opened
        if confirming and not is_same_code(confirming.started.workload.source, evaluator.workload.source):
            raise InputError(f"{file} has changed since that run; optimise it again")
        around.observer.status("checking the original")
        notes = _require_checkable(evaluator)
        first = [] if confirming else _first_steps(evaluator, settings, around, notes.append)
        make_folder(folder)
        spec = evaluator.recorded.keep(Path(evaluator.workload.file), folder) if evaluator.recorded else None
        if spec:
            notes.append(saved_note(spec))
            saved = file_digests(path for path in (spec, spec.with_suffix(SIDE_SUFFIX)) if path.exists())
            basis = dataclasses.replace(basis, files=basis.files | saved)
        if evaluator.recorded and not settings.python:
            settings = dataclasses.replace(settings, python=evaluator.recorded.recording.other_python())
        ncu = Ncu(evaluator.harness, evaluator.workload.mode, folder / "ncu", lambda text: note(text))
        note = notes.append  # until there is a journal
        counters = _counters_of_original(evaluator, ncu, note)
        findings = diagnose(evaluator.gpu, evaluator.baseline, counters)
        recalled = experience.recalled_by(replayed) if replayed else Recall()
        if settings.recall and not replayed:
            recalled = experience.recall(around.store, evaluator, findings)
        started = Started(
            run_id=run_id,
            time=datetime.now(UTC).isoformat(),
            settings=without_secrets(settings),
            workload=evaluator.workload,
            gpu=evaluator.gpu.name,
            timing=evaluator.timing,
            triton_version=evaluator.environment.triton,
            baseline=evaluator.baseline,
            margin=margin_for(evaluator.gpu, evaluator.timing),
            findings=findings,
            advice=recalled.advice,
            hints=recalled.configs,
            card=evaluator.environment.gpu if evaluator.timing == "measured" else None,
            recorded_spec=str(spec.relative_to(folder)) if spec else None,
            basis=basis,
            is_replay=replayed is not None,
            track_records=recalled.track_records,
            has_examples=recalled.has_examples,
            correction=recalled.correction,
        )
        with contextlib.closing(OptimizationContext(journal, around.observer, started)) as context:
            note = context.note
            for text in [*notes, *(f"the store's {problem}" for problem in around.store.problems())]:
                note(text)
            around.store.record_run(experience.run_record(context, journal))
            known = [*first, *experience.stored_steps(recalled.winners)]
            entries = around.entries(settings, evaluator.workload)
            yield Run(context, evaluator, settings, around.store, link, ncu, began, known, True, entries)


@contextlib.contextmanager
def reopened_run(
    run: str, changes: Callable[[RunSettings], RunSettings], around: Services, file: Path | None = None
) -> Iterator[Run]:
    began, journal = time.monotonic(), experience.find_journal(run, around.store)
    with contextlib.closing(OptimizationContext(journal, around.observer)) as context:
        started, settings = context.started, changes(context.settings)
        require_withheld(settings, "run")
        if context.settings.allow_lower_precision and not settings.allow_lower_precision:  # its verdicts would stand
            raise InputError("that run allowed lower precision, and its results may use it; start a new one")
        if settings.cuda_graph != context.settings.cuda_graph:  # its times would stand
            raise InputError("--cuda-graph cannot change within a run; start a new one")
        unchanged = settings == context.settings and context.finished and not context.finished.result.stopped
        offline = not around.searches or bool(unchanged and not has_work_for_model(context))
        spending = spending_of(settings, _usage_of_file(journal), around.spending)
        # A finished run can be reopened while its endpoint is still down.
        link = ModelConnection(settings, context, offline=offline, needs_endpoint=not unchanged, spending=spending)
        opening = with_recorded_spec(settings, started, journal)
        file = file or Path(started.workload.file)
        with _opened(file, opening, around, link, context, journal, began) as (evaluator, basis):
            require_same_work(started, evaluator)
            then = started.workload
            if then.origin != "spec":
                evaluator.workload = dataclasses.replace(
                    evaluator.workload, origin=then.origin, notes=then.notes, entries=then.entries
                )
            is_reestimated = started.timing == "estimated" and context.baseline != [p.time for p in evaluator.baseline]
            if changed := basis.changes_since(context.basis):
                around.observer.status(f"checking the candidates again, as {changed[0]} has changed")
            baseline = evaluator.baseline if is_reestimated else ()
            context.record(Resumed(without_secrets(settings), basis, afresh=around.applies, baseline=baseline))
            evaluator.baseline = context.started.baseline
            ncu = Ncu(evaluator.harness, evaluator.workload.mode, journal.parent / "ncu", context.note)
            entries = around.entries(settings, evaluator.workload)
            reopened = Run(context, evaluator, settings, around.store, link, ncu, began, (), around.searches, entries)
            reopened.search.estimate_again()
            reopened.search.verify_again()
            yield reopened


@contextlib.contextmanager
def _opened(
    file: Path,
    settings: RunSettings,
    around: Services,
    link: ModelConnection,
    earlier: RunState | None,
    journal: Path,
    began: float,
    *,
    needs_gpu: bool = False,
) -> Iterator[tuple[Evaluator, VerdictBasis]]:
    spec = Path(settings.spec) if settings.spec else None
    setup = EvaluatorSetup(
        file, spec, settings.gpu, settings.python, settings.seed, settings.allow_lower_precision, needs_gpu
    )
    setup = dataclasses.replace(
        setup,
        target=next(iter(settings.targets), None),
        command=settings.command,
        recording=around.recording,
        cuda_graph=settings.cuda_graph,
        timed_calls=tuple(item.call for item in earlier.started.workload.cases) if earlier else (),
    )
    # A run that had no working copy goes on without one.
    gathering = gather if earlier is None or earlier.started.workload.borrowed else None
    restore = without_earlier_change if earlier is None or earlier.started.workload.patched else None
    files: dict[str, str] = {}

    def while_starting() -> None:
        files.update(project_files(file.resolve(), spec))  # before the worker reads them, so no edit is missed
        link.preflight()

    with guarding_journal(journal), contextlib.closing(link), _explaining_time_limit(settings):
        require_room(*worker_folders())
        with open_evaluator(
            setup, around.observer.status, around.pool, while_starting, gathering, restore, deadline_of(settings, began)
        ) as evaluator:
            traced = {launch.kernel.file for profile in evaluator.baseline for launch in profile.launches}
            traced |= {item.file for item in evaluator.workload.borrowed}
            files = file_digests(path for path in map(Path, traced) if path.is_file()) | files
            yield evaluator, VerdictBasis(versions_of(evaluator.environment), files)


@contextlib.contextmanager
def _explaining_time_limit(settings: RunSettings) -> Iterator[None]:
    try:
        yield
    except OutOfTimeError:
        raise TecoError(
            f"{time_limit_reason(settings.max_minutes)} before the search could begin. Give a higher --max-minutes; "
            "what has been compiled is kept"
        ) from None


def _usage_of_file(journal: Path) -> Usage:
    """Its entry points share one limit."""
    usage = Usage()
    for each in {path.resolve() for path in (journal, *journals_with(journal))}:
        with contextlib.suppress(InputError):  # a kill during its first line leaves nothing to read
            usage += RunState(read_journal(each)).usage
    return usage


def has_work_for_model(run: RunState) -> bool:
    """Whether an outage or a limit left something unplanned, unwritten or unrepaired. A replay has no endpoint."""
    is_replay = run.started.is_replay if run.started.basis else not run.exchanges  # earlier releases do not say
    unwritten = any(node.written is None or run.is_cut_short(node) for node in run.nodes.values())
    return bool(run.settings.model and not is_replay and (unwritten or run.missed_iterations or repair_steps(run)))


def with_recorded_spec(settings: RunSettings, started: Started, journal: Path) -> RunSettings:
    """So that a run's calls are not recorded again, unless its spec is gone."""
    if settings.spec or not started.recorded_spec or not (spec := journal.parent / started.recorded_spec).is_file():
        return settings
    return dataclasses.replace(settings, spec=str(spec.resolve()), targets=())


def saved_note(spec: Path) -> str:
    values = f" (with its values in {side.name})" if (side := spec.with_suffix(SIDE_SUFFIX)).is_file() else ""
    return f"the recorded calls are saved as a spec{values}, which you can edit and give with --spec: {shown(spec)}"


def _counters_of_original(evaluator: Evaluator, ncu: Ncu, note: Callable[[str], None]) -> list[CaseCounters | None]:
    """Of as many cases as a small share of the time limit allows."""
    deadline, counters = evaluator.harness.pool.deadline, list[CaseCounters | None]()
    end = deadline.at
    deadline.at = deadline.share(_SHARE_FOR_NCU).at
    try:
        for index, item in enumerate(evaluator.workload.cases):
            counters.append(ncu.profile(None, item.case, f"original-{index}"))
    except OutOfTimeError:
        note(
            f"the time limit left ncu room for {len(counters)} of {len(evaluator.workload.cases)} cases. "
            "For the others, the diagnosis uses the compiled code"
        )
    deadline.at = end
    return counters


def _first_steps(
    evaluator: Evaluator, settings: RunSettings, around: Services, note: Callable[[str], None]
) -> list[Step]:
    """Inductor's Triton for PyTorch code. Without it, only a model or another agent can go on."""
    if not evaluator.workload.in_torch:
        return []
    around.observer.status("writing a first Triton version with Inductor")
    found, name = first_versions(evaluator), evaluator.workload.target.name
    if not (found.sources or settings.model or around.has_outside_agent):
        raise InputError(
            f"{name} has no Triton version: {found.failures[0]}. A model may write one: name it with --model"
        )
    for failure in found.failures:
        note(f"some calls of {name} have no first version: {failure}")
    return [Step("", FROM_INDUCTOR, source=source) for source in found.sources]


def _require_checkable(evaluator: Evaluator) -> list[str]:
    verifier = evaluator.verifier
    soundness = verifier.soundness("quick")
    if not soundness.verified:
        reasons = [*verifier.skipped_own_calls(), *map(str, soundness.faults)]
        raise UncheckableError(f"no values of the original can be compared here: {'; '.join(reasons)}")
    notes = [f"{UNSOUND_NOTE}, and only its defined values are compared: {fault}" for fault in soundness.faults]
    if evaluator.timing == "estimated" and any(fault.kind == "out_of_bounds" for fault in soundness.faults):
        notes.append("a call that goes out of bounds may crash on a GPU, and then no estimate for it holds")
    return notes


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        ignoring = DEFAULT_OUT.resolve() / ".gitignore"
        if folder.is_relative_to(ignoring.parent) and not ignoring.exists():
            ignoring.write_text("*\n")
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {(error.strerror or '').lower()}") from None


def without_secrets(settings: RunSettings) -> RunSettings:
    if re.search(r"@|\?(?!api-version=[\w-]*$)", settings.base_url or ""):
        settings = dataclasses.replace(settings, base_url=WITHHELD)
    return dataclasses.replace(settings, extra_body=WITHHELD) if settings.extra_body else settings


def require_withheld(settings: RunSettings, resumed: str) -> None:
    """Without them, the kernel could go to another provider."""
    if settings.base_url == WITHHELD:
        raise InputError(f"that {resumed}'s --base-url held credentials, so it was not kept; give it again")
    if settings.model and settings.extra_body == WITHHELD:
        raise InputError(
            f"that {resumed}'s --extra-body may hold secrets, so it was not kept; give it again, or '{{}}'"
        )
