"""`teco experiment`: chooses a hypothesis, tests it on a kernel, and stores the verdict."""

import difflib
import itertools
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from teco.agents.experimenter.agent import (
    ExperimentDesign,
    ExperimenterAgent,
    ExperimentOutcome,
    NotTestableError,
    needs_model,
)
from teco.agents.optimizer.brief import brief_for
from teco.agents.optimizer.strategist import Brief, Strategist
from teco.agents.reflector.agent import reflect_after_run
from teco.commands.learning.experiment_choice import OpenHypotheses, is_measured
from teco.commands.learning.reflect_and_learn import LearningServices
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.opening import EvaluatorSetup, open_evaluator
from teco.evaluation.runner.pool import WorkerPool
from teco.knowledge import schema
from teco.knowledge.claims import Evidence
from teco.knowledge.names import release
from teco.knowledge.storage.cache import LocalCache
from teco.orchestration.experience import run_record
from teco.orchestration.finishing.result import estimate_error
from teco.records.errors import InputError, UncheckableError
from teco.records.results.learning import ExperimentResult
from teco.records.run.journal import RunSettings, Started
from teco.records.run.state import RunState
from teco.records.text import one_line
from teco.records.timing import Duration, geometric_mean
from teco.tools.diagnosis import diagnose
from teco.tools.docs import docs_search

_MOST_KERNELS = 3  # of earlier runs; opening each takes seconds
_MOST_MODEL_REQUESTS = 2  # hypotheses that the model is asked about, since it may find that one does not apply


def experiment(
    learning: LearningServices,
    file: Path | None,
    *,
    spec: Path | None = None,
    gpu: str | None = None,
    python: str | None = None,
    hypothesis: str | None = None,
    target: str | None = None,
) -> ExperimentResult:
    """Without a file, it takes a kernel of an earlier run."""
    choices = OpenHypotheses.of(learning.store, hypothesis)
    setups = [EvaluatorSetup(file or Path(), spec, gpu, python, target=target)]
    if file is None:
        kernels = choices.earlier_kernels(setups[0], has_model=learning.settings is not None)
        if not (setups := list(itertools.islice(kernels, _MOST_KERNELS))):
            raise InputError("name a kernel file to experiment on: the store has no earlier run whose file is here")
    with learning.workers(python) as pool, learning.connected() as model:
        writer = None
        if model:
            from teco.agents.optimizer.agent import OptimizerAgent  # takes seconds to import

            writer = OptimizerAgent(model, lambda step: None, docs_search(learning.store, pool))
        runner = _ExperimentRunner(learning, choices, pool, writer)
        for setup in setups:
            if result := runner.try_kernel(setup, was_named=file is not None):
                return result
    obstacles = "".join(f"\n  {line}" for line in runner.obstacles)
    if model:
        obstacles += f"\nThe model used {learning.usage.tokens:,} tokens."
    raise InputError(f"no hypothesis can be tested. Name another kernel, or study more with `teco learn`.{obstacles}")


@dataclass
class _ExperimentRunner:
    """Tries hypotheses on a kernel until one can be tested. `obstacles` says why the others could not."""

    learning: LearningServices
    choices: OpenHypotheses
    pool: WorkerPool
    writer: Strategist | None
    obstacles: list[str] = field(default_factory=list)
    _model_requests: int = 0
    _began: float = field(default_factory=time.monotonic)

    def try_kernel(self, setup: EvaluatorSetup, *, was_named: bool) -> ExperimentResult | None:
        try:
            with open_evaluator(setup, self.learning.on_status, self.pool) as evaluator:
                return self._try_hypotheses(evaluator)
        except (InputError, UncheckableError) as error:
            if was_named:
                raise
            self.obstacles.append(f"{setup.file.name}: {one_line(str(error))}")
            return None

    def _try_hypotheses(self, evaluator: Evaluator) -> ExperimentResult | None:
        workload, gpu = evaluator.workload, evaluator.gpu
        self.learning.on_status("checking the original")
        if not evaluator.verifier.soundness("quick").verified:
            raise UncheckableError("no values of the original can be compared here; `teco check` says why")
        findings = diagnose(gpu, evaluator.baseline, [None] * len(evaluator.baseline))
        brief = brief_for(evaluator, findings)
        agent, run = ExperimenterAgent(evaluator, brief, self.writer), _new_record(evaluator, brief)
        reasons: Counter[str] = Counter()
        for path in self.choices.ranked(findings):
            try:
                design = self._design(agent, path, run)
            except NotTestableError as error:
                reasons[str(error)] += 1
                continue
            self.learning.on_status(f"testing {path}")
            observation = agent.observe(design, self.learning.on_status)
            return self._store_result(path, design, observation, run, evaluator)
        name = Path(workload.file).name
        self.obstacles += [f"{name}, {count} of them: {text}" for text, count in reasons.most_common(12)]
        return None

    def _design(self, agent: ExperimenterAgent, path: str, run: schema.RunRecord) -> ExperimentDesign:
        hypothesis = self.choices.hypotheses[path]
        if objection := self.choices.objection(path, run):
            raise NotTestableError(objection)
        asks_model = self.writer and needs_model(hypothesis)
        design = self._ask_model(agent, path, run) if asks_model else agent.design(hypothesis)
        return replace(design, strategy=replace(design.strategy, advice=(path,)))

    def _ask_model(self, agent: ExperimenterAgent, path: str, run: schema.RunRecord) -> ExperimentDesign:
        """What the model could not write is remembered, or every later command would pay to ask again."""
        declined = LocalCache(self.learning.store.path, "declined")
        key = f"{path} {run.fingerprint} {self.learning.model_name}"
        if key in declined and not self.choices.named:
            raise NotTestableError("this model could not write its treatment before")
        if self._model_requests == _MOST_MODEL_REQUESTS:
            raise NotTestableError(
                f"the model is asked about {_MOST_MODEL_REQUESTS} at a time; run this again for more"
            )
        self._model_requests += 1
        self.learning.on_status(f"asking the model for the treatment of {path}")
        try:
            return agent.design(self.choices.hypotheses[path])
        except NotTestableError:
            declined.put(key)
            raise

    def _store_result(
        self,
        path: str,
        design: ExperimentDesign,
        observation: ExperimentOutcome,
        blank: schema.RunRecord,
        evaluator: Evaluator,
    ) -> ExperimentResult:
        store, usage, hypothesis = self.learning.store, self.learning.usage, self.choices.hypotheses[path]
        cost = schema.Cost(time.monotonic() - self._began, usage.input_tokens, usage.output_tokens, usage.dollars)
        run = _with_outcome(replace(blank, model=self.learning.model_name, cost=cost), design, observation, evaluator)
        store.record_run(run)
        evidence = _evidence(run, design, observation)
        notes = self.learning.store_problems()
        # An estimate does not overrule a measurement, nor an undecided experiment an earlier verdict.
        outranked = is_measured(hypothesis) and run.timing == "estimated"
        if outranked or (hypothesis.verdict in ("supported", "refuted") and not evidence):
            store.add_evidence(path, evidence)
            notes.append(f"the store keeps its earlier verdict, {hypothesis.verdict}")
        else:
            store.mark_hypothesis(path, observation.conclusion, f"{observation.reason} (run {run.run_id})", evidence)
        notes += [f"this also changed {lesson}" for lesson in reflect_after_run(store, run, None)]
        control, treatment = (arm.source.splitlines(keepends=True) for arm in (design.control, design.treatment))
        return ExperimentResult(
            run_id=run.run_id,
            hypothesis=path,
            text=hypothesis.text,
            verdict=observation.conclusion,
            reason=observation.reason,
            timing=run.timing,
            file=run.file,
            gpu=run.gpu,
            factor=design.factor,
            diff="".join(difflib.unified_diff(control, treatment, "control", "treatment", n=1)),
            cases=tuple(observation.cases.values()),
            estimate_error=estimate_error(evaluator),
            notes=tuple(notes),
            model=self.learning.model_name,
            usage=usage,
        )


def _new_record(evaluator: Evaluator, brief: Brief) -> schema.RunRecord:
    """The record of a run that has only started. An experiment has no journal."""
    run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-experiment-{secrets.token_hex(2)}"
    kernel = brief.workload, brief.gpu, evaluator.timing, brief.triton_version, evaluator.baseline
    started = Started(run_id, schema.now(), RunSettings(), *kernel, margin=1.0, findings=brief.findings)
    return replace(run_record(RunState([started]), Path()), kind="experiment", status="finished", journal="")


def _with_outcome(
    run: schema.RunRecord, design: ExperimentDesign, observation: ExperimentOutcome, evaluator: Evaluator
) -> schema.RunRecord:
    """The control's times are stored as the run's baseline."""
    compared = [observation.cases.get(index) for index in range(len(run.cases))]
    control = tuple(Duration(each.control_ms, run.timing) if each else None for each in compared)
    treatment = tuple(Duration(each.treatment_ms, run.timing) if each else None for each in compared)
    won = tuple(index for index, each in observation.cases.items() if each.effect == "faster")
    outcome: schema.Outcome = "failed" if observation.faults else "unchecked"
    faults = [fault for fault in observation.faults if all(fault != each.fault for each in design.mistakes)]
    arms = ((design.control, control), (design.treatment, treatment))
    attempt = schema.Attempt(
        design.strategy,
        "won" if won else "no_gain" if observation.cases else outcome,
        tuple(each.speedup if each else None for each in compared) if observation.cases else (),
        (*design.mistakes, *map(schema.Mistake, faults)),
        tuple(schema.StoredTrial(arm.config, times) for arm, times in arms if arm.config and observation.cases),
    )
    cases = tuple(
        replace(case, baseline=before, final=after if index in won else before) if before and after else case
        for index, (case, before, after) in enumerate(zip(run.cases, control, treatment, strict=True))
    )
    winner = schema.Winner(design.strategy, design.treatment.source, design.treatment.config, won)
    beat_the_original = bool(won) and design.control.source == evaluator.workload.source
    return replace(run, cases=cases, attempts=(attempt,), winners=(winner,) * beat_the_original)


def _evidence(run: schema.RunRecord, design: ExperimentDesign, observation: ExperimentOutcome) -> list[Evidence]:
    """An undecided experiment counts neither for nor against."""
    if observation.conclusion == "undecided":
        return []
    speedup = geometric_mean([case.speedup for case in observation.cases.values()])
    supports, note = observation.conclusion == "supported", f"{design.factor}, in {run.target}"
    return [
        Evidence(run.run_id, supports, note, run.timing, float(f"{speedup:.3g}"), run.gpu, release(run.triton_version))
    ]
