"""An open run: it searches, finishes, and keeps its journal safe from a full disk."""

import contextlib
import dataclasses
import os
import shlex
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from teco.agents.reflector.agent import reflect_after_run
from teco.dispatch.plan import DispatchPlan
from teco.evaluation.evaluator import EvaluationCache, Evaluator
from teco.evaluation.runner.pool import WorkerPool
from teco.knowledge.store import KnowledgeStore
from teco.llm.spending import Spending
from teco.orchestration import experience
from teco.orchestration.beam_search import BeamSearch
from teco.orchestration.budget import Budget
from teco.orchestration.compiled_code import keep_ir
from teco.orchestration.context import Observer, OptimizationContext, SilentObserver
from teco.orchestration.finishing.in_time import finish_in_time
from teco.orchestration.finishing.result import conclude
from teco.orchestration.model_connection import ModelConnection
from teco.records.errors import Interrupted
from teco.records.files import explaining_full_disk, require_room
from teco.records.profile import CaseProfile
from teco.records.results import OptimizeResult
from teco.records.run.journal import (
    Finished,
    Profiled,
    RunSettings,
    Step,
    Verified,
)
from teco.records.verdict import Verdict
from teco.records.workload import Workload
from teco.tools.docs import docs_search
from teco.tools.example_search import ExampleSearch
from teco.tools.ncu import Ncu
from teco.workload.recorded.recording import Recording


@dataclasses.dataclass(frozen=True)
class CompletedRun:
    """A finished run whose evaluator can still be used."""

    result: OptimizeResult
    settings: RunSettings
    evaluator: Evaluator
    plan: DispatchPlan
    spending: Spending | None = None


@dataclasses.dataclass(frozen=True)
class Services:
    """What a run works with: the store, the observer of its progress, and the workers."""

    store: KnowledgeStore
    observer: Observer = dataclasses.field(default_factory=SilentObserver)
    pool: WorkerPool | None = None  # None: the run starts its own
    every_entry: bool = False  # go on to the file's other entry points
    may_write_spec: bool = False  # beside a file that has no workload
    recording: Recording | None = None  # of the file's calls, from the run of another entry point
    applies: bool = False  # the patch goes into the user's file, so no verdict is taken from a journal
    searches: bool = True  # or else a reopened run is only verified and finished again
    spending: Spending | None = None  # of the bench or the file that the run is part of
    has_outside_agent: bool = False  # it proposes over MCP
    later_entries: int = 0  # that share this run's time limit, beside those that `every_entry` finds

    def entries(self, settings: RunSettings, workload: Workload) -> int:
        """How many entry points share a run's time limit."""
        return max(len(settings.targets or workload.entries) * self.every_entry, 1) + self.later_entries


@dataclasses.dataclass
class Run:
    """An open run: its journal, evaluator and search. `optimize`, `confirm` and the MCP server each hold one."""

    context: OptimizationContext
    evaluator: Evaluator
    settings: RunSettings  # with the credentials that the journal lacks
    store: KnowledgeStore
    link: ModelConnection
    ncu: Ncu
    began: float
    known: Sequence[Step] = ()  # stored winners of the same kernel, and Inductor's version of PyTorch code
    searches: bool = True
    entries: int = 1  # that share the time limit, with this one

    def __post_init__(self) -> None:
        context = self.context
        self.evaluator.answers = EvaluationCache(dict(context.profiles), dict(context.verdicts), self._journal_answer)
        keep_ir(context, context.path.parent)
        self.budget = Budget(context, self.began, self.link.spending, 1 / self.entries)
        examples = ExampleSearch(self.store, context.started.gpu) if context.started.has_examples else None
        agent = self.link.agent(context, self.budget, docs_search(self.store, self.evaluator.harness.pool), examples)
        self.search = BeamSearch(context, self.evaluator, self.budget, self.ncu, agent, self.link.close)
        if examples and self.settings.recall and (model := self.link.live_model) and not context.started.is_replay:
            on_step = context.observer.agent_step
            self.search.choose_advice = lambda brief: experience.chosen_advice(model, self.store, brief, on_step)

    def search_and_finish(self) -> CompletedRun:
        try:
            if self.searches or not (earlier := self.context.finished):
                return self.finish(self._search(), may_fall_back=True)
            if earlier.result.interrupted:
                self.budget.interrupted.set()
            return self.finish(earlier.result.stopped)
        except KeyboardInterrupt:
            raise Interrupted(f"interrupted. To resume: teco optimize --resume {self.context.started.run_id}") from None

    def _search(self) -> str | None:
        end = self.budget.search_end
        self.evaluator.harness.pool.deadline.at = end.at
        if end.at is not None:  # it stays armed for the reflection's call
            timer = threading.Timer(min(end.seconds_left(), threading.TIMEOUT_MAX), self.link.close)
            timer.daemon = True
            timer.start()
        return self.search.run(self.known)

    def finish(self, stopped: str | None = None, *, may_fall_back: bool = False) -> CompletedRun:
        """Emits the best so far, and stores the run with its lessons."""
        context = self.context
        for key in list(context.outdated_profiles):
            self.evaluator.answers.profiles.pop(key, None)
        try:
            emitted = finish_in_time(context, self.evaluator, self.budget)
            if may_fall_back and not emitted.plan.variants and self.search.fall_back():
                emitted = finish_in_time(context, self.evaluator, self.budget)
        except KeyboardInterrupt:
            self.search.interrupt()
            emitted = finish_in_time(context, self.evaluator, self.budget)  # what has been checked is remembered
        stopped = stopped or (self.budget.stop_reason() if self.budget.end.seconds_left() <= 0 else None)
        result = conclude(context, self.evaluator, emitted, self.budget, self.ncu, stopped)
        context.record(Finished(result, emitted.chosen))
        keep_ir(context, context.path.parent)
        self.store.record_run(record := experience.run_record(context, context.path))
        context.observer.status("reflecting")
        lessons = reflect_after_run(self.store, record, self.link.live_model)
        if lessons or context.usage != result.usage:
            # The reflection's call belongs in the run's cost.
            result = dataclasses.replace(result, usage=context.usage, lessons=lessons)
            context.record(Finished(result, emitted.chosen))
            self.store.record_run(dataclasses.replace(record, cost=experience.cost_of(context)))
        return CompletedRun(result, self.settings, self.evaluator, emitted.plan, self.link.spending)

    def _journal_answer(self, key: str, answer: CaseProfile | Verdict) -> None:
        require_room(*worker_folders())
        self.context.record(Profiled(key, answer) if isinstance(answer, CaseProfile) else Verified(key, answer))


def worker_folders() -> list[Path]:
    """Its scratch folder's home, and Triton's cache."""
    cache = os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton")
    return [Path(tempfile.gettempdir()), Path(cache)]


def guarding_journal(journal: Path) -> contextlib.AbstractContextManager[None]:
    """Turns a full disk into an error that says what is saved."""

    def saved() -> str:
        if not journal.exists():
            return "The search had not begun"
        command = f"teco optimize --resume {shlex.quote(str(journal))}"
        return f"The run so far is saved in its journal. Free some space, and go on with: {command}"

    return explaining_full_disk(saved, journal.parent, *worker_folders())
