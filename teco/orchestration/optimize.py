"""A whole run: open the kernel, recall, search, emit, and remember."""

import contextlib
import dataclasses
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from teco.agents.reflector import reflect_after_run
from teco.dispatch import Plan
from teco.evaluation.evaluator import Answers, Evaluator
from teco.evaluation.opening import Setup, open_evaluator
from teco.evaluation.pool import WorkerPool
from teco.evaluation.statistics import SMALLEST_GAIN
from teco.hardware.cost import model_error
from teco.knowledge.schema import Recall
from teco.knowledge.store import KnowledgeStore
from teco.orchestration import memory
from teco.orchestration.budget import Budget
from teco.orchestration.context import Observer, OptimizationContext, Silent
from teco.orchestration.drafting import provide_spec
from teco.orchestration.finish import Finisher
from teco.orchestration.model_link import ModelLink
from teco.orchestration.outputs import conclude
from teco.orchestration.search import Search
from teco.records.errors import InputError, Interrupted, NoWorkloadError, UncheckableError
from teco.records.journal import (
    JOURNAL_SUFFIX,
    Finished,
    Profiled,
    Resumed,
    RunSettings,
    Started,
    Step,
    Verified,
    read_journal,
)
from teco.records.profile import CaseProfile
from teco.records.results import OptimizeResult
from teco.records.run import RunState
from teco.records.verdict import Verdict
from teco.tools.diagnosis import diagnose
from teco.tools.docs import docs_search
from teco.tools.gathering import gather
from teco.tools.ncu import Ncu
from teco.workload.modules import locate

_WITHHELD = "(withheld)"
_SHORTLIST = 3  # leaders per case that `confirm` measures, since estimates misrank close ones


@dataclasses.dataclass(frozen=True)
class Completed:
    """A finished run whose worker is still there."""

    result: OptimizeResult
    settings: RunSettings
    evaluator: Evaluator
    plan: Plan


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What a run works with, apart from its settings."""

    store: KnowledgeStore
    observer: Observer = dataclasses.field(default_factory=Silent)
    pool: WorkerPool | None = None  # None: the run starts its own
    afterwards: Callable[[Completed], OptimizeResult] = lambda completed: completed.result
    may_write_spec: bool = False  # beside a file that has no workload


def optimize(
    file: Path, settings: RunSettings, around: Surroundings, *, out: Path | None = None, replay: str | None = None
) -> OptimizeResult:
    """With `replay`, the model's replies come from that run's journal, and no endpoint is used."""
    recorded = RunState(read_journal(memory.find_journal(replay, around.store))) if replay else None
    if recorded:
        spec, gpu = settings.spec or recorded.settings.spec, recorded.started.gpu
        settings = dataclasses.replace(recorded.settings, spec=spec, python=settings.python, gpu=gpu, base_url=None)
    file, link = locate(file, settings.python), ModelLink(settings, recorded)
    try:
        return _start(file, settings, around, out, link, replayed=recorded)
    except NoWorkloadError:
        if not around.may_write_spec:
            raise
        spec = provide_spec(file, settings, link, out=out, pool=around.pool, on_status=around.observer.status)
    return _start(file, dataclasses.replace(settings, spec=str(spec)), around, out, link, replayed=recorded)


def resume(
    run: str, changes: Callable[[RunSettings], RunSettings], around: Surroundings, *, file: Path | None = None
) -> OptimizeResult:
    """Goes on from the journal, and repeats no paid call. `changes` may raise the limits or move the endpoint."""
    began, journal = time.monotonic(), memory.find_journal(run, around.store)
    with contextlib.closing(OptimizationContext(journal, around.observer)) as context:
        started, settings = context.started, changes(context.settings)
        if settings.base_url == _WITHHELD:  # the default would send the kernel to another provider
            raise InputError("that run's --base-url held credentials, so its journal lacks it; give it again")
        unchanged = settings == context.settings and context.finished and not context.finished.result.stopped
        link = ModelLink(settings, context, offline=bool(unchanged))
        with _opened(file or Path(started.workload.file), settings, around, link) as evaluator:
            _require_same_work(started, evaluator)
            evaluator.baseline = started.baseline
            context.record(Resumed(_without_secrets(settings)))
            result, plan = _drive(context, evaluator, around.store, link, (), began)
            return around.afterwards(Completed(result, settings, evaluator, plan))


def confirm(
    run: str,
    around: Surroundings,
    *,
    file: Path | None = None,
    spec: Path | None = None,
    gpu: str | None = None,
    python: str | None = None,
    out: Path | None = None,
) -> OptimizeResult:
    """Measures an earlier run's shortlist, as a new run: a measurement never replaces an estimate in place."""
    earlier = RunState(read_journal(memory.find_journal(run, around.store)))
    settings = RunSettings(
        spec=str(spec.resolve()) if spec else earlier.settings.spec,
        gpu=gpu,
        python=python,
        seed=earlier.settings.seed,
        allow_lower_precision=earlier.settings.allow_lower_precision,
        iterations=0,
        recall=False,
        targets=(earlier.started.workload.target.name,),
    )
    file = file or Path(earlier.started.workload.file)
    return _start(file, settings, around, out, ModelLink(settings), confirming=earlier)


def _start(
    file: Path,
    settings: RunSettings,
    around: Surroundings,
    out: Path | None,
    link: ModelLink,
    *,
    replayed: RunState | None = None,
    confirming: RunState | None = None,
) -> OptimizeResult:
    began = time.monotonic()
    stem = re.sub(r"[^A-Za-z0-9_]", "", file.stem)[:40]
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{stem}-{secrets.token_hex(2)}"
    folder = (out or Path("teco-out") / run_id).resolve()
    with _opened(file, settings, around, link, needs_gpu=confirming is not None) as evaluator:
        if confirming and confirming.started.workload.source != evaluator.workload.source:
            raise InputError(f"{file} has changed since that run; optimise it again")
        around.observer.status("checking the original")
        notes = _require_checkable(evaluator.verifier.soundness("quick"))
        _make_folder(folder)
        ncu = Ncu(evaluator.harness, evaluator.workload.mode, folder / "ncu", notes.append)
        counters = [ncu.profile(None, item.case, f"original-{i}") for i, item in enumerate(evaluator.workload.cases)]
        findings = diagnose(evaluator.gpu, evaluator.baseline, counters)
        recalled = memory.recall(around.store, evaluator, findings) if settings.recall and not replayed else Recall()
        started = Started(
            run_id=run_id,
            time=datetime.now(UTC).isoformat(),
            settings=_without_secrets(settings),
            workload=evaluator.workload,
            gpu=evaluator.gpu.name,
            timing=evaluator.timing,
            triton_version=evaluator.environment.triton,
            baseline=evaluator.baseline,
            margin=SMALLEST_GAIN if evaluator.timing == "measured" else model_error(evaluator.gpu).margin,
            findings=findings,
            advice=replayed.started.advice if replayed else recalled.advice,
            hints=replayed.started.hints if replayed else recalled.configs,
        )
        known = _shortlist(confirming) if confirming else memory.stored_steps(recalled.winners)
        journal = folder / f"{run_id}{JOURNAL_SUFFIX}"
        with contextlib.closing(OptimizationContext(journal, around.observer, started)) as context:
            for note in [*notes, *(f"the store's {problem}" for problem in around.store.problems())]:
                context.note(note)
            around.store.record_run(memory.run_record(context, journal))
            result, plan = _drive(context, evaluator, around.store, link, known, began, ncu)
        return around.afterwards(Completed(result, settings, evaluator, plan))


def _drive(
    context: OptimizationContext,
    evaluator: Evaluator,
    store: KnowledgeStore,
    link: ModelLink,
    known: Sequence[Step],
    began: float,
    ncu: Ncu | None = None,
) -> tuple[OptimizeResult, Plan]:
    def journal_answer(key: str, answer: CaseProfile | Verdict) -> None:
        context.record(Profiled(key, answer) if isinstance(answer, CaseProfile) else Verified(key, answer))

    evaluator.answers = Answers(dict(context.profiles), dict(context.verdicts), journal_answer)
    budget = Budget(context, began)
    ncu = ncu or Ncu(evaluator.harness, evaluator.workload.mode, context.path.parent / "ncu", context.note)
    search = Search(
        context,
        evaluator,
        budget,
        ncu,
        link.agent(context, budget, docs_search(store, evaluator.harness.pool)),
        link.close,
    )
    try:
        stopped = search.run(known)
        try:
            emitted = Finisher(context, evaluator).finish()
        except KeyboardInterrupt:
            search.interrupt()
            emitted = Finisher(context, evaluator).finish()  # what has been checked is remembered
        result = conclude(context, evaluator, emitted, budget, ncu, stopped)
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted. To go on: teco optimize --resume {context.started.run_id}") from None
    context.record(Finished(result, emitted.chosen))
    store.record_run(record := memory.run_record(context, context.path))
    context.observer.status("reflecting")
    lessons = reflect_after_run(store, record, link.live_model)
    if lessons or context.usage != result.usage:
        # The reflection's call belongs in the run's cost.
        result = dataclasses.replace(result, usage=context.usage, lessons=lessons)
        context.record(Finished(result, emitted.chosen))
        store.record_run(memory.run_record(context, context.path))
    return result, emitted.plan


@contextlib.contextmanager
def _opened(
    file: Path, settings: RunSettings, around: Surroundings, link: ModelLink, *, needs_gpu: bool = False
) -> Iterator[Evaluator]:
    spec = Path(settings.spec) if settings.spec else None
    setup = Setup(file, spec, settings.gpu, settings.python, settings.seed, settings.allow_lower_precision, needs_gpu)
    setup = dataclasses.replace(setup, target=next(iter(settings.targets), None))
    with (
        contextlib.closing(link),
        open_evaluator(setup, around.observer.status, around.pool, link.preflight, gather) as evaluator,
    ):
        yield evaluator


def _require_checkable(soundness: Verdict) -> list[str]:
    if not soundness.verified:
        reasons = [*map(str, soundness.faults), *(text for text in soundness.not_checked if "own calls" in text)]
        raise UncheckableError(f"no values of the original can be compared here: {'; '.join(reasons)}")
    return [f"the original is unsound, and only its defined values are compared: {fault}" for fault in soundness.faults]


def _require_same_work(started: Started, evaluator: Evaluator) -> None:
    then, now = started.workload, evaluator.workload
    if (then.source, then.target, then.cases) != (now.source, now.target, now.cases):
        raise InputError(f"{started.workload.file} or its spec has changed since that run; start a new one")
    if (started.gpu, started.timing) != (evaluator.gpu.name, evaluator.timing):
        raise InputError(f"that run has {started.timing} times for {started.gpu}, and cannot go on with this GPU")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {(error.strerror or '').lower()}") from None


def _without_secrets(settings: RunSettings) -> RunSettings:
    has_credentials = re.search("[@?]", settings.base_url or "")
    return dataclasses.replace(settings, base_url=_WITHHELD) if has_credentials else settings


def _shortlist(run: RunState) -> list[Step]:
    entries = [(node, leader) for node in run.nodes.values() for leader in node.leaders]
    entries = [entry for entry in entries if entry[1].source != run.started.workload.source]
    steps: dict[str, Step] = {}
    for case in range(len(run.baseline)):
        timed = [(time.ms, node, leader) for node, leader in entries if (time := leader.times[case])]
        for _, node, leader in sorted(timed, key=lambda entry: entry[0])[:_SHORTLIST]:
            steps.setdefault(leader.source, Step("", node.step.strategy, source=leader.source))
    return list(steps.values())
