import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from teco.agents.optimizer.brief import brief_for
from teco.agents.optimizer.writing_tools import TextEdit
from teco.agents.prompting import excerpt_for, rules_for_outside_agents
from teco.commands import check_and_profile
from teco.evaluation.opening import EvaluatorSetup
from teco.evaluation.runner.pool import WorkerPool
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.names import normal_tag, release
from teco.knowledge.retrieval.query import Answer
from teco.knowledge.store import KnowledgeStore
from teco.orchestration.context import Observer
from teco.orchestration.experience import find_journal
from teco.orchestration.measuring.measurement import compiled_code, measurement_of, original_as_leader
from teco.orchestration.model_connection import ModelConnection
from teco.orchestration.opening import new_run, reopened_run
from teco.orchestration.planners import Proposal, built_in_proposal, more_trials
from teco.orchestration.run import Run, Services, guarding_journal
from teco.records.errors import DiskFullError, InputError
from teco.records.results import CheckResult, OptimizeResult, ProfileResult
from teco.records.results.mcp import BaselineCase, Candidate, Inspection
from teco.records.run.journal import RunSettings, Step, read_journal
from teco.records.run.measurement import CompiledForm
from teco.records.run.state import Node, RunState
from teco.records.run.strategy import FAMILIES, Strategy
from teco.records.text import one_line
from teco.source.editing import replace_definitions, replace_text
from teco.source.files import MAX_SOURCE_BYTES, normalised
from teco.tools.docs import docs_search
from teco.workload.installed_modules import locate

_MOST_OPEN_RUNS = 4  # others are opened again from their journals
_MOST_LESSON_CHARACTERS = 2000


@dataclass
class _OpenRun:
    run: Run
    resources: contextlib.ExitStack


class McpSession:
    """The open runs of one MCP server. Calls run one at a time, since they share the worker and the GPU."""

    def __init__(self, store: KnowledgeStore, pool: WorkerPool) -> None:
        self.store, self.pool = store, pool
        self._open: dict[str, _OpenRun] = {}
        self.search_docs = docs_search(store, pool)
        self._lock = threading.Lock()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].resources.close()

    def inspect(self, file: Path, settings: RunSettings, under: Path | None, observer: Observer) -> Inspection:
        settings = dataclasses.replace(settings, iterations=0)
        file = locate(file, settings.python)
        with self._lock:
            connection = ModelConnection(settings)
            run = self._keep_open(
                lambda services: new_run(file, settings, services, None, connection, under=under), observer
            )
            run.context.note("the candidates that are marked as a model's came from an agent outside TECO")
            with self._guarding(run):
                run.search.run(run.known)
            return _inspection(run)

    def submit(
        self,
        run_id: str,
        strategy: Strategy,
        code: str,
        parent: str | None,
        trials: int | None,
        observer: Observer,
        edits: Sequence[TextEdit] = (),
    ) -> Candidate:
        """`code` holds the top-level definitions that are new or changed. `edits` apply after it."""
        if not (code.strip() or edits):
            raise InputError("give `code`, `edits` or both")
        if len(code) + sum(len(edit.new) for edit in edits) > MAX_SOURCE_BYTES:
            raise InputError(f"the code is larger than the limit of {MAX_SOURCE_BYTES:,} bytes")
        with self._using_run(run_id, observer) as run:
            if unknown := [case for case in strategy.expects if not 0 <= case < len(run.evaluator.baseline)]:
                raise InputError(f"there is no case {unknown[0]}; they count from 0")
            before = excerpt_for(run.evaluator.workload, _source(run.context, parent))
            module = replace_definitions(before.text, normalised(code)) if code.strip() else before.text
            for edit in edits:
                module = replace_text(module, edit.old, edit.new)
            source = before.restore(module)
            if strategy.family not in FAMILIES:
                family = one_line(strategy.family, 60)
                raise InputError(f"there is no family {family!r}; choose from {', '.join(FAMILIES)}")
            [node] = run.search.take(Proposal((Step("", strategy, parent, None, source, None, trials),)))
            return _measured(run, node)

    def tune(self, run_id: str, candidate: str | None, trials: int | None, observer: Observer) -> list[Candidate]:
        """Without a candidate, tries the built-in strategies that are left."""
        with self._using_run(run_id, observer) as run:
            if candidate is None:
                proposal = built_in_proposal(run.context, run.evaluator, 1)
            else:
                _source(run.context, candidate)
                if not run.context.nodes[candidate].passed:
                    raise InputError(f"{candidate} has not passed the checks")
                proposal = Proposal((more_trials(run.context.nodes[candidate]),))
            steps = tuple(
                step if trials is None else dataclasses.replace(step, trials=trials) for step in proposal.steps
            )
            nodes = run.search.take(Proposal(steps, passed_over=proposal.passed_over))
            return [_measured(run, node) for node in nodes]

    def candidates(self, run_id: str) -> list[Candidate]:
        state = self._read(run_id)
        return [_candidate(state, node) for node in state.nodes.values()]

    def source(self, run_id: str, candidate: str | None) -> str:
        state = self._read(run_id)
        return excerpt_for(state.started.workload, _source(state, candidate)).text

    def read_code(
        self, run_id: str, candidate: str | None, kernel: str, form: CompiledForm, case: int | None, page: int
    ) -> str:
        state = self._read(run_id)
        _source(state, candidate)
        if not (leaders := state.nodes[candidate].leaders if candidate else [original_as_leader(state)]):
            raise InputError(f"{candidate} has not passed the checks")
        return compiled_code(state, leaders, kernel, form, case, page)

    def emit(self, run_id: str, observer: Observer) -> OptimizeResult:
        with self._using_run(run_id, observer) as run:
            return run.finish().result

    def profile(self, setup: EvaluatorSetup, observer: Observer) -> ProfileResult:
        with self._lock, self.pool.lend() as pool:
            return check_and_profile.profile(setup, None, observer.status, pool)

    def check(self, setup: EvaluatorSetup, candidate: Path | None, observer: Observer) -> CheckResult:
        with self._lock, self.pool.lend() as pool:
            return check_and_profile.check(setup, candidate, observer.status, pool)

    def query(self, gpu: str, tags: Sequence[str]) -> Answer:
        """Without the diffs, which `open_example` gives one at a time."""
        answer = self.store.query(gpu, tags)
        return dataclasses.replace(answer, examples=tuple(dataclasses.replace(e, diff="") for e in answer.examples))

    def record_lesson(self, run_id: str, lesson: Lesson, tags: Sequence[str]) -> str:
        """Its evidence is the stored run, whose figures the agent cannot supply."""
        if not 0 < len(lesson.text.strip()) <= _MOST_LESSON_CHARACTERS:
            raise InputError(f"a lesson has 1 to {_MOST_LESSON_CHARACTERS:,} characters")
        stored = self.store.find_run(run_id)
        tried = [attempt for attempt in stored.attempts if lesson.family in (None, attempt.strategy.family)]
        if not tried:
            families = ", ".join(dict.fromkeys(attempt.strategy.family for attempt in stored.attempts))
            raise InputError(f"that run tried only: {families}" if families else "emit first: no attempt is stored yet")
        about_speed = lesson.kind == "speed"
        if about_speed and not any(attempt in stored.counted for attempt in tried):
            raise InputError("that run supports no lesson on speed: its gain was not emitted, or rests on a guess")
        timing, triton = stored.timing if about_speed else None, release(stored.triton_version)
        evidence = Evidence(stored.run_id, note="as the agent read it", timing=timing, gpu=stored.gpu, triton=triton)
        conditions = Conditions(tuple(filter(None, map(normal_tag, tags))), (stored.gpu,) if about_speed else ())
        return self.store.add_lesson(dataclasses.replace(lesson, conditions=conditions, evidence=(evidence,)))

    def _read(self, run_id: str) -> RunState:
        """Opening the run would run its kernel, and add to its journal."""
        with self._lock:
            return RunState(read_journal(find_journal(self.store.find_run(run_id).run_id, self.store)))

    @contextlib.contextmanager
    def _using_run(self, run_id: str, observer: Observer) -> Iterator[Run]:
        with self._lock:
            run_id = run_id if run_id in self._open else self.store.find_run(run_id).run_id
            basis = self._open[run_id].run.context.basis if run_id in self._open else None
            if basis and basis.edited_files():  # its evaluator remembers the original as it was
                self._open.pop(run_id).resources.close()
            if run_id not in self._open:
                self._keep_open(lambda services: reopened_run(run_id, _without_a_model, services), observer)
            self._open[run_id] = latest = self._open.pop(run_id)
            latest.run.context.observer = observer
            with self._guarding(latest.run):
                yield latest.run

    @contextlib.contextmanager
    def _guarding(self, run: Run) -> Iterator[None]:
        try:
            with guarding_journal(run.context.path):
                yield
        except DiskFullError:  # its evaluator may remember the failed writes as faults
            self._open.pop(run.context.started.run_id).resources.close()
            raise

    def _keep_open(self, opening: Callable[[Services], AbstractContextManager[Run]], observer: Observer) -> Run:
        with contextlib.ExitStack() as resources:
            pool = resources.enter_context(self.pool.lend())
            run = resources.enter_context(opening(Services(self.store, observer, pool, has_outside_agent=True)))
            self._open[run.context.started.run_id] = _OpenRun(run, resources.pop_all())
        if len(self._open) > _MOST_OPEN_RUNS:
            self._open.pop(next(iter(self._open))).resources.close()
        return run


def _without_a_model(settings: RunSettings) -> RunSettings:
    return dataclasses.replace(settings, model=None, base_url=None, max_minutes=None)


def _source(state: RunState, candidate: str | None) -> str:
    """With the tuner's best numbers. A candidate that failed has its own text, to be repaired."""
    if candidate is None:
        return state.started.workload.source
    node = state.nodes.get(candidate)
    if not (node and node.written and node.written.source):
        raise InputError(f"this run has no candidate {one_line(candidate, 40)!r}")
    return node.leaders[0].source if node.leaders else node.written.source


def _inspection(run: Run) -> Inspection:
    started = run.context.started
    brief = brief_for(run.evaluator, allow_lower_precision=run.settings.allow_lower_precision)
    times = zip(started.workload.cases, run.context.baseline, brief.roofline_shares, strict=True)
    return Inspection(
        run_id=started.run_id,
        gpu=started.gpu,
        gpu_description=brief.gpu_description,
        triton_version=started.triton_version,
        timing=started.timing,
        margin=started.margin,
        seen=check_and_profile.explain(run.evaluator),
        cases=tuple(BaselineCase(item.case.label, time.ms, share) for item, time, share in times),
        findings=started.findings,
        advice=started.advice,
        source=excerpt_for(started.workload, started.workload.source).text,
        rules=rules_for_outside_agents(brief),
        candidates=tuple(_candidate(run.context, node) for node in run.context.nodes.values()),
        notes=(*started.workload.notes, *run.context.notes),
        entries=started.workload.entries,
        features=brief.features,
        measurement=measurement_of(run.context, run.evaluator.gpu, None, [original_as_leader(run.context)]),
    )


def _measured(run: Run, node: Node) -> Candidate:
    """Its findings stand beside the measurement, and not in it too."""
    state = run.context
    found = measurement_of(state, run.evaluator.gpu, node, node.leaders, node.trials) if node.leaders else None
    return dataclasses.replace(_candidate(state, node), measurement=found)


def _candidate(state: RunState, node: Node) -> Candidate:
    verdict = node.written.verdict if node.written else None
    status = "fail" if node.fault and not node.leaders else verdict.status if verdict else "unchecked"
    faults = [*(verdict.faults if verdict else ()), *(fault for each in node.rejections for fault in each.faults)]
    return Candidate(
        id=node.id,
        name=node.step.strategy.name,
        parent=node.step.parent,
        verdict=status,
        reasons=tuple(map(str, faults)) or (verdict.not_checked if verdict and status == "unchecked" else ()),
        timing=state.started.timing,
        speedups=tuple(state.speedups([node])),
        wins=state.won(node),
        config=node.leaders[0].config if node.leaders else {},
        findings=node.tuned.findings if node.tuned else (),
    )
