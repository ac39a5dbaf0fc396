"""`teco experiment`: choose, test, and remember."""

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
from teco.hardware.cost import model_error
from teco.knowledge import schema
from teco.knowledge.characterize import characterize, fingerprint
from teco.knowledge.claims import Evidence
from teco.knowledge.names import release
from teco.knowledge.storage.cache import LocalCache
from teco.records.errors import InputError, UncheckableError
from teco.records.results.learning import ExperimentResult
from teco.records.text import one_line
from teco.records.timing import Duration, geometric_mean
from teco.tools.diagnosis import diagnose
from teco.tools.docs import docs_search

_MOST_KERNELS = 3  # of earlier runs; opening each takes seconds
_MOST_WRITTEN = 2  # hypotheses that the model is asked about, since it may find that one does not apply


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
    agenda = OpenHypotheses.of(learning.store, hypothesis)
    setups = [EvaluatorSetup(file or Path(), spec, gpu, python, target=target)]
    if file is None:
        kernels = agenda.earlier_kernels(setups[0], has_model=learning.settings is not None)
        if not (setups := list(itertools.islice(kernels, _MOST_KERNELS))):
            raise InputError("name a kernel file to experiment on: the store has no earlier run whose file is here")
    with learning.workers(python) as pool, learning.connected() as model:
        writer = None
        if model:
            from teco.agents.optimizer.agent import OptimizerAgent  # takes seconds to import

            writer = OptimizerAgent(model, lambda step: None, docs_search(learning.store, pool))
        laboratory = _ExperimentRunner(learning, agenda, pool, writer)
        for setup in setups:
            if result := laboratory.try_kernel(setup, was_named=file is not None):
                return result
    obstacles = "".join(f"\n  {line}" for line in laboratory.obstacles)
    if model:
        obstacles += f"\nThe model used {learning.usage.tokens:,} tokens."
    raise InputError(f"no hypothesis can be tested. Name another kernel, or study more with `teco learn`.{obstacles}")


@dataclass
class _ExperimentRunner:
    learning: LearningServices
    agenda: OpenHypotheses
    pool: WorkerPool
    writer: Strategist | None
    obstacles: list[str] = field(default_factory=list)
    _written: int = 0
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
        agent, run = ExperimenterAgent(evaluator, brief, self.writer), _blank_run(evaluator, brief)
        objections: Counter[str] = Counter()
        for path in self.agenda.ranked(findings):
            try:
                design = self._design(agent, path, run)
            except NotTestableError as error:
                objections[str(error)] += 1
                continue
            self.learning.on_status(f"testing {path}")
            observation = agent.observe(design, self.learning.on_status)
            return self._remember(path, design, observation, run, evaluator)
        name = Path(workload.file).name
        self.obstacles += [f"{name}, {count} of them: {text}" for text, count in objections.most_common(12)]
        return None

    def _design(self, agent: ExperimenterAgent, path: str, run: schema.RunRecord) -> ExperimentDesign:
        hypothesis = self.agenda.hypotheses[path]
        if objection := self.agenda.objection(path, run):
            raise NotTestableError(objection)
        asks_model = self.writer and needs_model(hypothesis)
        design = self._ask_model(agent, path, run) if asks_model else agent.design(hypothesis)
        return replace(design, strategy=replace(design.strategy, advice=(path,)))

    def _ask_model(self, agent: ExperimenterAgent, path: str, run: schema.RunRecord) -> ExperimentDesign:
        """What the model could not write is remembered, or every later command would pay to ask again."""
        declined = LocalCache(self.learning.store.path, "declined")
        key = f"{path} {run.fingerprint} {self.learning.model_name}"
        if key in declined and not self.agenda.named:
            raise NotTestableError("this model could not write its treatment before")
        if self._written == _MOST_WRITTEN:
            raise NotTestableError(f"the model is asked about {_MOST_WRITTEN} at a time; run this again to go on")
        self._written += 1
        self.learning.on_status(f"asking the model for the treatment of {path}")
        try:
            return agent.design(self.agenda.hypotheses[path])
        except NotTestableError:
            declined.put(key)
            raise

    def _remember(
        self,
        path: str,
        design: ExperimentDesign,
        observation: ExperimentOutcome,
        blank: schema.RunRecord,
        evaluator: Evaluator,
    ) -> ExperimentResult:
        store, usage, hypothesis = self.learning.store, self.learning.usage, self.agenda.hypotheses[path]
        cost = schema.Cost(time.monotonic() - self._began, usage.input_tokens, usage.output_tokens, usage.dollars)
        run = _filled(replace(blank, model=self.learning.model_name, cost=cost), design, observation, evaluator)
        store.record_run(run)
        evidence = _evidence(run, design, observation)
        notes = self.learning.store_problems()
        # Neither an estimate nor an undecided experiment takes back what is known better.
        outranked = is_measured(hypothesis) and run.timing == "estimated"
        if outranked or (hypothesis.verdict in ("supported", "refuted") and not evidence):
            store.add_evidence(path, evidence)
            notes.append(f"the store keeps its earlier verdict, {hypothesis.verdict}")
        else:
            store.mark_hypothesis(path, observation.conclusion, f"{observation.reason} (run {run.run_id})", evidence)
        notes += [f"this also changed {lesson}" for lesson in reflect_after_run(store, run, None)]
        lines = (arm.source.splitlines(keepends=True) for arm in (design.control, design.treatment))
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
            diff="".join(difflib.unified_diff(next(lines), next(lines), "control", "treatment", n=1)),
            cases=tuple(observation.cases.values()),
            estimate_error=str(model_error(evaluator.gpu)) if run.timing == "estimated" else None,
            notes=tuple(notes),
            model=self.learning.model_name,
            usage=usage,
        )


def _blank_run(evaluator: Evaluator, brief: Brief) -> schema.RunRecord:
    workload = evaluator.workload
    return schema.RunRecord(
        run_id=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-experiment-{secrets.token_hex(2)}",
        kind="experiment",
        file=workload.file,
        target=workload.target.name,
        fingerprint=fingerprint(workload),
        gpu=brief.gpu,
        triton_version=brief.triton_version,
        timing=evaluator.timing,
        characteristics=characterize(workload, brief.baseline, brief.findings),
        cases=tuple(
            schema.CaseResult(item.case.label, schema.Shape.of(item.call), profile.time, profile.time, item.weight)
            for item, profile in zip(workload.cases, brief.baseline, strict=True)
            if profile.time
        ),
    )


def _filled(
    run: schema.RunRecord, design: ExperimentDesign, observation: ExperimentOutcome, evaluator: Evaluator
) -> schema.RunRecord:
    """The control stands where a search has its baseline."""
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
