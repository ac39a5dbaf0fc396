"""The search loop: propose, write, verify, tune, prune, and go round again.

Every step first asks the journal what is already done, so a resumed run takes the same path.
"""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from teco.agents.optimizer.brief import brief_for
from teco.agents.optimizer.strategist import Brief, CandidateDraft, Strategist
from teco.evaluation.evaluator import Evaluator
from teco.orchestration import policy
from teco.orchestration.budget import Budget
from teco.orchestration.context import OptimizationContext
from teco.orchestration.planners import Proposal, built_in_proposal, model_proposal
from teco.records.errors import ModelError
from teco.records.profile import CaseProfile, Finding
from teco.records.run.journal import Leader, Planned, Step, Times, Tried, Tuned, Written
from teco.records.run.state import Node
from teco.records.verdict import Verdict
from teco.tools.diagnosis import diagnose
from teco.tools.ncu import CaseCounters, Ncu
from teco.tools.tuner import tune

# A trial on the virtual GPU is all compile time, and its result only a shortlist.
_DEFAULT_TRIALS = {"measured": 20, "estimated": 8}


@dataclasses.dataclass
class BeamSearch:
    """The beam search of one run. It grows the tree of strategies in `context`."""

    context: OptimizationContext
    evaluator: Evaluator
    budget: Budget
    ncu: Ncu
    agent: Strategist | None = None
    on_interrupt: Callable[[], None] = lambda: None

    def run(self, known: Sequence[Step]) -> str | None:
        """Iteration 0 checks the `known` winners of earlier runs. Returns why the search ended early, if it did."""
        context, beam = self.context, policy.Beam()
        try:
            for iteration in range(context.settings.iterations + 1):
                if iteration not in context.iterations:
                    if reason := self.budget.stop_reason() or self._at_roofline():
                        return reason
                    steps = self._propose(iteration, beam, known)
                    if iteration and not steps:
                        break
                self._in_parallel(self._write_verify_tune, [node for node in context.nodes.values() if node.unfinished])
                beam = policy.prune(context)
        except KeyboardInterrupt:
            self.interrupt()
        return self.budget.stop_reason() or (self.budget.spent_reason() if self.agent else None)

    def _write_verify_tune(self, node: Node) -> None:
        if node.written is None and not self.budget.stop_reason() and (draft := self._write(node)):
            verdict = draft.verdict or (None if draft.source is None else self._verify(draft.source))
            self.context.record(Written(node.id, draft.source, verdict, draft.setbacks))
        if node.passed:
            self._tune(node)

    def take(self, proposal: Proposal) -> list[Node]:
        """One more iteration, with steps that an agent proposed over MCP."""
        steps = self._record_plan(max(self.context.iterations, default=0) + 1, [proposal])
        nodes = [self.context.nodes[step.id] for step in steps]
        self._in_parallel(self._write_verify_tune, nodes)
        return nodes

    def interrupt(self) -> None:
        """The first Ctrl-C ends the search with the best so far. The second is raised again."""
        if self.budget.interrupted.is_set():
            raise KeyboardInterrupt
        self.budget.interrupted.set()
        self.context.observer.status("interrupted: keeping the best so far (Ctrl-C again leaves at once)")
        self.on_interrupt()

    def _propose(self, iteration: int, beam: policy.Beam, known: Sequence[Step]) -> tuple[Step, ...]:
        context = self.context
        if iteration or known:
            context.observer.status(
                f"iteration {iteration} of {context.settings.iterations}" if iteration else "checking earlier winners"
            )
        proposals = [
            built_in_proposal(context, self.evaluator, iteration, beam) if iteration else Proposal(tuple(known))
        ]
        if iteration and self.agent and not self.budget.spent_reason():
            try:
                proposals.append(model_proposal(context, self.agent, self._brief(), iteration, beam))
            except ModelError as error:
                context.note(f"the model did not plan iteration {iteration}: {error}")
        return self._record_plan(iteration, proposals)

    def _record_plan(self, iteration: int, proposals: Sequence[Proposal]) -> tuple[Step, ...]:
        context = self.context
        numbers = itertools.count(len(context.nodes) + 1)
        steps = tuple(dataclasses.replace(step, id=f"n{next(numbers)}") for each in proposals for step in each.steps)
        if steps or not iteration:
            context.record(Planned(iteration, steps, tuple(name for each in proposals for name in each.pruned)))
        return steps

    def _in_parallel(self, work: Callable[[Node], None], nodes: Sequence[Node]) -> None:
        """So that one node is evaluated while the model writes another."""
        threads = ThreadPoolExecutor(max(1, len(nodes)))
        futures = [threads.submit(work, node) for node in nodes]
        threads.shutdown(wait=False)  # a second Ctrl-C must not wait for them
        try:
            wait(futures)
        except KeyboardInterrupt:
            self.interrupt()
        for future in futures:
            future.result()

    def _write(self, node: Node) -> CandidateDraft | None:
        """A model verifies and repairs its code as it writes. None leaves the node for --resume."""
        step, context = node.step, self.context
        if step.source is not None:
            return CandidateDraft(step.source)
        if self.agent is None:
            return None
        if any(name and not context.nodes[name].leaders for name in (step.parent, step.donor)):  # rejected since
            return CandidateDraft()
        parent, donor = (context.nodes[name].leaders[0].source if name else None for name in (step.parent, step.donor))
        start = parent or self.evaluator.workload.source
        try:
            draft = self.agent.write(self._brief(), step.strategy, start, self._verify, donor)
        except ModelError as error:
            context.note(f"the model did not write {step.strategy.name}: {error}")
            return None
        was_cut_short = self.budget.stop_reason() or self.budget.spent_reason()
        return draft if not was_cut_short or (draft.verdict and draft.verdict.status == "pass") else None

    def _verify(self, source: str) -> Verdict:
        return self.evaluator.verify(source, "quick")

    def _tune(self, node: Node) -> None:
        context, step = self.context, node.step
        assert node.written is not None and node.written.source is not None
        trials = context.settings.trials if step.trials is None else step.trials
        tuning = tune(
            node.written.source,
            self.evaluator,
            self.evaluator.gpu,
            trials=0 if not node.iteration else _DEFAULT_TRIALS[self.evaluator.timing] if trials is None else trials,
            seed=context.settings.seed + zlib.crc32(step.strategy.name.encode()),
            families=None if step.knobs is None else frozenset(step.knobs),
            hints=context.started.hints,
            cases=step.strategy.expects or None,
            should_stop=lambda: self.budget.stop_reason() is not None,
            on_trial=lambda trial: context.record(Tried(node.id, trial.config, _times(trial.profiles))),
        )
        leaders = tuple(Leader(each.source, each.config, _times(each.profiles)) for each in tuning.leaders)
        findings = self._diagnose(node, leaders[0], tuning.leaders[0].profiles) if leaders else ()
        context.record(Tuned(node.id, leaders, findings, self.budget.stop_reason() is None, tuning.faults))

    def _diagnose(self, node: Node, leader: Leader, profiles: Sequence[CaseProfile]) -> tuple[Finding, ...]:
        """A strategy that stalls gets a light ncu profile of its slowest case, to tell the model why."""
        timed = [index for index, profile in enumerate(profiles) if profile.time]
        speedups = self.context.best_of([leader.times])
        stalled = all((speedup or 0.0) <= self.context.started.margin for speedup in speedups)
        counters: list[CaseCounters | None] = [None] * len(timed)
        if stalled and self.agent and timed and not self.budget.stop_reason():
            worst = min(timed, key=lambda index: speedups[index] or 0.0)
            found = self.ncu.profile(leader.source, self.evaluator.workload.cases[worst].case, node.id, light=True)
            counters = [found if index == worst else None for index in timed]
        return diagnose(self.evaluator.gpu, [profiles[index] for index in timed], counters)

    def _at_roofline(self) -> str | None:
        share = policy.share_if_at_roofline(self.context, self.evaluator.gpu, self.context.nodes.values())
        if share is not None and self.context.iterations:
            return f"every case is at {share:.0%} of the roofline or more ({self.evaluator.timing})"
        return None

    def _brief(self) -> Brief:
        started, lower = self.context.started, self.context.settings.allow_lower_precision
        return brief_for(self.evaluator, started.findings, started.advice, allow_lower_precision=lower)


def _times(profiles: Sequence[CaseProfile]) -> Times:
    return tuple(profile.time for profile in profiles)
