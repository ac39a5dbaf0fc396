"""The search loop: propose, write, verify, tune, prune, and go round again.

Every step first asks the journal what is already done, so a resumed run takes the same path.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from teco.agents.optimizer.brief import brief_for
from teco.agents.optimizer.strategist import Brief, CandidateDraft, Strategist
from teco.evaluation.evaluator import Evaluator
from teco.evaluation.runner.deadline import OutOfTimeError
from teco.orchestration import policy
from teco.orchestration.budget import Budget
from teco.orchestration.context import OptimizationContext
from teco.orchestration.measuring.node_tuner import NodeTuner, leaders_of
from teco.orchestration.planners import (
    Proposal,
    built_in_proposal,
    fallback_proposal,
    model_proposal,
    repair_steps,
    small_gain_proposal,
)
from teco.records.errors import ModelError
from teco.records.profile import CaseProfile, Finding
from teco.records.run.journal import Advised, Leader, Planned, Rejected, Retimed, Step, Tuned, Written
from teco.records.run.state import Node
from teco.records.run.strategy import Advice
from teco.records.text import one_line
from teco.records.verdict import Tier, Verdict
from teco.tools.diagnosis import diagnose
from teco.tools.ncu import CaseCounters, Ncu


@dataclasses.dataclass
class BeamSearch:
    """The beam search of one run. It grows the tree of strategies in `context`."""

    context: OptimizationContext
    evaluator: Evaluator
    budget: Budget
    ncu: Ncu
    agent: Strategist | None = None
    on_interrupt: Callable[[], None] = lambda: None
    choose_advice: Callable[[Brief], tuple[Advice, ...]] | None = None

    def run(self, known: Sequence[Step]) -> str | None:
        """Iteration 0 checks the `known` winners of earlier runs. Returns why the search ended early, if it did."""
        context, beam = self.context, policy.Beam()
        try:
            for iteration in range(context.settings.iterations + 1):
                if iteration not in context.iterations or (self.agent and iteration in context.missed_iterations):
                    if reason := self.budget.stop_reason() or self._at_roofline():
                        return reason
                    self._propose(iteration, beam, known)
                    if iteration not in context.iterations:  # nothing new
                        break
                nodes = [node for node in context.nodes.values() if node.unfinished]
                self._write_verify_tune(nodes)
                while repairs := self._verify_fastest_in_full():
                    self._write_verify_tune(repairs)
                beam = policy.prune(context)
            self._add_small_gains()
        except KeyboardInterrupt:
            self.interrupt()
        except OutOfTimeError:  # the journal has what was done, and --resume does the rest
            pass
        return self.budget.stop_reason() or (self.budget.spent_reason() if self.agent else None)

    def _add_small_gains(self) -> None:
        """They count as a part of the last round, so that --resume can add further rounds."""
        context = self.context
        while (last := max(context.iterations, default=0)) and not (self.budget.stop_reason() or self._at_roofline()):
            context.observer.status("timing other rewrites of the fastest code")
            if not (nodes := self._record_plan(last, [small_gain_proposal(context, self.evaluator)])):
                break
            self._write_verify_tune(nodes)

    def _write_verify_tune(self, nodes: Sequence[Node]) -> None:
        """In parallel, so that one node is evaluated while the model writes another."""
        written = {node.id: threading.Event() for node in nodes}

        def work(node: Node) -> None:
            try:
                if node.unwritten and not self.budget.stop_reason() and (draft := self._write(node)):
                    self._record_draft(node, draft)
            finally:
                written[node.id].set()
            if node.passed:
                earlier = self._earlier_nodes(node)
                for other in (other for other in earlier if other.id in written):
                    written[other.id].wait()  # so that which of two twins is tuned does not depend on timing
                self._tune(node, earlier)

        threads = ThreadPoolExecutor(max(1, len(nodes)))
        futures = [threads.submit(work, node) for node in nodes]
        threads.shutdown(wait=False)  # a second Ctrl-C must not wait for them
        try:
            wait(futures)
        except KeyboardInterrupt:
            self.interrupt()
        for future in futures:
            future.result()

    def _record_draft(self, node: Node, draft: CandidateDraft) -> None:
        verdict = draft.verdict or (None if draft.source is None else self._verify(draft.source))
        cut_short = draft.cut_short is not None
        remarks = draft.strategy, draft.hints, draft.dead_ends, draft.last_words
        self.context.record(Written(node.id, draft.source, verdict, draft.setbacks, cut_short, *remarks))

    def _earlier_nodes(self, node: Node) -> list[Node]:
        """The built-in rules do not see the model's."""
        earlier = itertools.takewhile(lambda other: other is not node, self.context.nodes.values())
        return [other for other in earlier if node.proposed.origin == "model" or other.proposed.origin != "model"]

    def _verify_fastest_in_full(self) -> list[Node]:
        """Returns new nodes that repair the model's failures. Finishing would check the same code, so few cost more."""
        context, passed = self.context, set[str]()
        while self.agent and not (self.budget.stop_reason() or self.budget.spent_reason()):
            if repairs := repair_steps(context):
                return [node for when, steps in repairs.items() for node in self._record_plan(when, [Proposal(steps)])]
            fastest = [each for each in policy.fastest_leaders(context) if each[0].step.strategy.origin == "model"]
            if not (unchecked := [(node, leader) for node, leader in fastest if leader.source not in passed]):
                break
            node, leader = unchecked[0]
            context.observer.status(f"checking {node.id} in full")
            if (verdict := self.evaluator.verify(leader.source, "full")).status == "pass":
                passed.add(leader.source)
            else:
                context.record(Rejected.for_verdict(node.id, leader.config, verdict))
        return []

    def estimate_again(self) -> None:
        """For a reopened run whose times come from another cost model. A case that a leader has lost stays lost."""
        for node, leader in [(node, each) for node, each in self.context.leaders() if each.config in node.outdated]:
            pairs = zip(leader.times, self.evaluator.profile([leader.source])[0], strict=True)
            self.context.record(Retimed(node.id, leader.config, tuple(old and new.time for old, new in pairs)))

    def verify_again(self) -> None:
        """Rejects the leaders of a reopened run that no longer pass. It is free while their verdicts stand."""
        context = self.context
        winners = {each.leader.source for each in context.finished.chosen} if context.finished else set()
        for node, leader in context.leaders():
            tier: Tier = "full" if leader.source in winners else "quick"
            if (verdict := self.evaluator.verify(leader.source, tier)).status != "pass":
                fault = one_line(verdict.problem, 300)
                name = one_line(node.step.strategy.name, 40)
                context.note(f"{node.id} ({name}) no longer passes the checks, and is rejected: {fault}")
                context.record(Rejected.for_verdict(node.id, leader.config, verdict, passed_before=True))

    def take(self, proposal: Proposal) -> list[Node]:
        """One more iteration, with steps that an agent proposed over MCP."""
        nodes = self._record_plan(max(self.context.iterations, default=0) + 1, [proposal])
        self._write_verify_tune(nodes)
        return nodes

    def fall_back(self) -> bool:
        """One more step, for when nothing could be emitted. Returns whether there was one to take."""
        proposal = fallback_proposal(self.context)
        if not proposal.steps or self.budget.stop_reason():
            return False
        self.evaluator.harness.pool.deadline.at = self.budget.search_end.at  # finishing sets its own
        with contextlib.suppress(OutOfTimeError):
            self._write_verify_tune(self._record_plan(max(self.context.iterations), [proposal]))
        return True

    def interrupt(self) -> None:
        """The first Ctrl-C ends the search with the best so far. The second is raised again."""
        if self.budget.interrupted.is_set():
            raise KeyboardInterrupt
        self.budget.interrupted.set()
        self.context.observer.status("interrupted: keeping the best so far (Ctrl-C again leaves at once)")
        self.on_interrupt()

    def _propose(self, iteration: int, beam: policy.Beam, known: Sequence[Step]) -> None:
        """In an iteration that the model missed, only its part is left."""
        context = self.context
        if iteration or known:
            context.observer.status(
                f"iteration {iteration} of {context.settings.iterations}"
                if iteration
                else "checking the first candidates"
            )
        proposals = [] if iteration else [Proposal(tuple(known))]
        if iteration and iteration not in context.iterations:
            proposals.append(built_in_proposal(context, self.evaluator, iteration, beam))
        model_planned = False if iteration and self.agent else None
        if iteration and self.agent and not self.budget.spent_reason():
            self._let_model_choose_advice()
            try:
                proposals.append(model_proposal(context, self.agent, self._brief, iteration, beam))
                model_planned = True
            except ModelError as error:
                self._note_outage(f"plan iteration {iteration}", str(error))
        self._record_plan(iteration, proposals, model_planned)

    def _let_model_choose_advice(self) -> None:
        """Only before its first plan: other advice later would change requests that have been paid for."""
        context = self.context
        has_planned = any(each.key and each.label == "propose" for each in context.exchanges.values())
        if self.choose_advice and not (context.is_advice_chosen or has_planned):
            try:
                context.record(Advised(self.choose_advice(self._brief)))
            except ModelError as error:
                context.observer.agent_step(f"choose examples: {error}. Those that the rules recall are kept")

    def _record_plan(
        self, iteration: int, proposals: Sequence[Proposal], model_planned: bool | None = None
    ) -> list[Node]:
        context = self.context
        numbers = itertools.count(len(context.nodes) + 1)
        steps = tuple(dataclasses.replace(step, id=f"n{next(numbers)}") for each in proposals for step in each.steps)
        pruned = tuple(name for each in proposals for name in each.pruned) if steps else ()
        if steps or not iteration or (model_planned is False) != (iteration in context.missed_iterations):
            context.record(Planned(iteration, steps, pruned, model_planned))
        for step in (step for each in proposals for step in each.passed_over):
            context.record(step)
        return [context.nodes[step.id] for step in steps]

    def _note_outage(self, task: str, error: str) -> None:
        self.context.note(f"the model did not {task}: {error.rstrip('.')}. --resume tries again", until_resumed=True)

    def _write(self, node: Node) -> CandidateDraft | None:
        """A model verifies, repairs and measures its code as it writes. None leaves the node for --resume."""
        step, context = node.step, self.context
        if step.source is not None:
            return CandidateDraft(step.source)
        if self.agent is None:
            return None
        parent, donor = (self._best_source(name) for name in (step.parent, step.donor))
        start = parent or self.evaluator.workload.source
        try:
            if step.repairs:
                source, verdict = _rejected_code(context.nodes[step.repairs])
                draft = self.agent.repair(self._brief, node.proposed, start, self._verify_repair, source, verdict)
            elif (step.parent and not parent) or (step.donor and not donor):  # rejected since
                return CandidateDraft()
            else:
                draft = self.agent.write(self._brief, node.proposed, start, self._tuner(node), donor)
        except ModelError as error:
            self._note_outage(f"write {node.proposed.name}", str(error))
            return None
        if draft.cut_short:
            task = "revise" if draft.verdict and draft.verdict.status == "pass" else "repair"
            self._note_outage(f"{task} {node.proposed.name}", draft.cut_short)
        return draft

    def _best_source(self, name: str | None) -> str | None:
        return next((leader.source for leader in self.context.nodes[name].leaders), None) if name else None

    def _verify(self, source: str) -> Verdict:
        return self.evaluator.verify(source, "quick")

    def _verify_repair(self, source: str) -> Verdict:
        """The quick checks cannot see the fault that is being repaired."""
        quick = self._verify(source)
        return self.evaluator.verify(source, "full") if quick.status == "pass" else quick

    def _tuner(self, node: Node) -> NodeTuner:
        return NodeTuner(self.context, self.evaluator, self.budget, node)

    def _tune(self, node: Node, earlier: Sequence[Node]) -> None:
        context, step, tuner = self.context, node.step, self._tuner(node)
        assert node.written is not None and node.written.source is not None
        if twin := tuner.trials and tuner.twin_among(earlier):
            context.note(f"{node.id} is the same program as {twin.id}, so only its own numbers are timed")
        tuning = tuner.tune(node.written.source, 0 if twin else tuner.trials, node.written.hints, context.record)
        leaders = leaders_of(tuning)
        findings = self._diagnose(node, leaders[0], tuning.leaders[0].profiles) if leaders else ()
        context.record(Tuned(node.id, leaders, findings, self.budget.stop_reason() is None, tuning.faults))
        for guess in [*policy.unclaimed_gains(context, node).values()][:1]:
            context.note(
                f"no gain is claimed for {node.id} ({one_line(step.strategy.name, 40)}), as its estimate rests on "
                f"a guess that the original's does not: {guess}"
            )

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

    @property
    def _brief(self) -> Brief:
        return dataclasses.replace(self._brief_without_advice, advice=self.context.advice)

    @functools.cached_property
    def _brief_without_advice(self) -> Brief:
        started, settings = self.context.started, self.context.settings
        lower = settings.allow_lower_precision
        brief = brief_for(self.evaluator, started.findings, allow_lower_precision=lower)
        return dataclasses.replace(brief, margin=started.margin, revisions=settings.revisions)


def _rejected_code(node: Node) -> tuple[str, Verdict]:
    assert node.tuned is not None
    rejection = node.rejections[0]
    source = next(leader.source for leader in node.tuned.leaders if leader.config == rejection.config)
    return source, rejection.verdict
