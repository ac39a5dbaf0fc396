import dataclasses
from collections.abc import Callable, Sequence

from teco.agents.optimizer.planning import ProposeTask, ReviewTask
from teco.agents.optimizer.strategist import Branch, Brief, CandidateDraft, Check, Decision
from teco.agents.optimizer.writing import WriteTask
from teco.agents.tool_loop import converse
from teco.evaluation.runner.deadline import OutOfTimeError
from teco.llm.client import ChatModel
from teco.records.errors import ModelError
from teco.records.run.journal import PassedOver
from teco.records.run.strategy import Advice, Strategy
from teco.records.text import one_line
from teco.records.verdict import Verdict
from teco.tools.example_search import ExampleSearch

_PLANNING_STEPS = 2


class OptimizerAgent:
    """Proposes, writes and reviews strategies with a model. Thread-safe: no smolagents agent is shared."""

    def __init__(
        self,
        model: ChatModel,
        on_step: Callable[[str], None],
        search_docs: Callable[[str], str] | None = None,
        on_passed_over: Callable[[PassedOver], None] = lambda step: None,
        examples: ExampleSearch | None = None,
    ) -> None:
        self._on_passed_over, self._examples = on_passed_over, examples
        self._model, self._on_step, self._search_docs = model, on_step, search_docs

    def propose(self, brief: Brief, count: int) -> list[Strategy]:
        """The first strategy comes from a call that has not seen the advice.

        So do all, if the advice is only examples of families that the model proposes by itself. It still gets their
        diffs when it writes.
        """
        if count < 1:
            return []
        own = self._propose(brief, count if all(item.diff for item in brief.advice) else 1, advice=(), taken=())
        families = {strategy.family for strategy in own}
        if count == 1 or all(item.diff and item.family in families for item in brief.advice):
            return own
        try:
            advised = self._propose(brief, count - 1, brief.advice, taken=own[:1])
        except ModelError as error:
            self._on_step(f"propose: {error}")
            return own
        strategies = [*own[:1], *advised]
        for strategy in (each for each in own if all(each.name != other.name for other in strategies)):
            self._on_passed_over(PassedOver(strategy, None, "the model chose again after it had read the advice"))
        return strategies

    def write(
        self, brief: Brief, strategy: Strategy, parent_source: str, check: Check, donor_source: str | None = None
    ) -> CandidateDraft:
        task = WriteTask(brief, strategy, parent_source, check, donor_source, self._search_docs, self._examples)
        return self._write(strategy, task)

    def repair(
        self, brief: Brief, strategy: Strategy, parent_source: str, check: Check, source: str, verdict: Verdict
    ) -> CandidateDraft:
        task = WriteTask(brief, strategy, parent_source, check, None, self._search_docs, self._examples)
        task.go_on_from(source, verdict)
        return self._write(strategy, task)

    def review(self, brief: Brief, branches: Sequence[Branch], count: int) -> list[Decision]:
        task = ReviewTask(brief, branches, max(count, 0))
        self._plan("review", task)
        return task.decisions()

    def _write(self, strategy: Strategy, task: WriteTask) -> CandidateDraft:
        """Once a version has been checked, a ModelError or the time limit only ends the repairs and revisions."""
        label = f"write {one_line(strategy.name, 48)}"
        try:
            converse(self._model, label, task, task.most_steps, self._on_step)
        except (ModelError, OutOfTimeError) as error:
            if task.draft().source is None:
                raise
            self._on_step(f"{label}: {error}")
            return dataclasses.replace(task.draft(), cut_short=str(error))
        return task.draft()

    def _propose(self, brief: Brief, count: int, advice: Sequence[Advice], taken: Sequence[Strategy]) -> list[Strategy]:
        task = ProposeTask(brief, count, advice, taken)
        self._plan("propose", task)
        return task.strategies

    def _plan(self, label: str, task: ProposeTask | ReviewTask) -> None:
        mistake = converse(self._model, label, task, _PLANNING_STEPS, self._on_step)
        if not task.done:
            raise ModelError(f"the model gave no usable answer to {label}: {one_line(mistake)}")
        for step in task.passed_over():
            self._on_passed_over(step)
