"""The reflector's task for the model. The model writes a lesson's text, and only the runs supply its evidence."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from teco.agents.prompting import build_prompt
from teco.agents.reflector.fault_lessons import complaint, fault_evidence, lesson_kind, mistakes_of
from teco.agents.reflector.speed_lessons import SpeedClaim, same_claim, shared_symptoms
from teco.agents.tool_loop import Action, ListTask
from teco.knowledge.claims import Conditions, Evidence, Lesson
from teco.knowledge.names import normal_gpu, normal_tag, release
from teco.knowledge.schema import RunRecord
from teco.llm.client import Prompt
from teco.llm.replies import listed
from teco.records.text import one_line

_MOST_LESSONS = 3
_LONGEST_LESSON = 500
# The evidence holds the figures with their timing. In a lesson's text an estimate would pass for a measurement.
_FIGURE = re.compile(r"(?<![\w.])\d+(\.\d+)?(x(?![\w ]\d|\w)|\u00d7(?! ?\d)|%| ?(times faster|ms\b|us\b))")

_Texts = Annotated[list[Annotated[str, BeforeValidator(str)]], BeforeValidator(listed)]
_Word = Annotated[str, BeforeValidator(lambda value: normal_tag(str(value or "")))]


class _Insight(BaseModel):
    text: str = Field(description="A rule for other kernels and its reason, in at most three sentences.")
    runs: _Texts = Field(description="The ids of the runs that show it.")
    fault: _Word = Field(default="", description="For a rule from a fault: the fault's kind.")
    family: _Word = Field(default="", description="For a rule about speed: the strategy's family.")
    strategies: _Texts = Field(default=[], description="For a rule about speed: the names of the strategies meant.")
    pays: bool = Field(default=True, description="False if the rule is that they gain nothing here.")
    tags: _Texts = Field(default=[], description="Tags that a kernel must have for the rule to hold.")
    same_as: int | None = Field(default=None, description="The number of a known lesson that already says it.")

    @property
    def claim(self) -> SpeedClaim:
        return SpeedClaim(self.family, self.pays, frozenset(map(normal_tag, self.strategies)) - {""})


class _Insights(BaseModel):
    """Submits the lessons, best first. An empty list is a good answer."""

    lessons: Annotated[list[_Insight], BeforeValidator(listed)] = Field(description="The lessons.")


class _Duplicates(BaseModel):
    """Merges two known lessons that say the same."""

    duplicate: int = Field(description="The number of the one to drop.")
    into: int = Field(description="The number of the one to keep.")


class ReflectTask(ListTask):
    """Asks the model for lessons from a few runs, and for duplicates among the known lessons."""

    prose_form = 'JSON: [{"text": "", "runs": [""], "fault": "", "family": "", "tags": []}]'

    def __init__(self, runs: Sequence[RunRecord], known: Mapping[str, Lesson], author: str) -> None:
        self._runs = {run.run_id: run for run in runs}
        self._known = dict(enumerate(known.items(), 1))
        self._author = author
        self.actions = [Action("record_lessons", _Insights, self._record)]
        if len(known) > 1:
            self.actions.append(Action("merge_lessons", _Duplicates, self._merge))
        self.lessons: list[Lesson] = []
        self.duplicates: list[tuple[str, str]] = []
        self.refusals: list[str] = []

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        known = [lesson for _, lesson in self._known.values()]
        return build_prompt("reflect", None, runs=list(self._runs.values()), known=known, complaint=complaint)

    def settle(self, flawless: bool) -> str:
        return f"{len(self.lessons)} lessons"

    def _record(self, arguments: _Insights) -> str:
        for insight in arguments.lessons:
            outcome = self._lesson(insight)
            if isinstance(outcome, str):
                self.refusals.append(f"refused the model's lesson '{one_line(insight.text, 60)}': {outcome}")
            elif len(self.lessons) < _MOST_LESSONS:
                self.lessons.append(outcome)
        self.done = True
        return "recorded"

    def _merge(self, arguments: _Duplicates) -> str:
        if arguments.duplicate in self._known and arguments.into in self._known:
            self.duplicates.append((self._known[arguments.duplicate][0], self._known[arguments.into][0]))
        self.done = True
        return "merged"

    def _lesson(self, insight: _Insight) -> Lesson | str:
        """The lesson, or the reason why it is refused."""
        text, tags = one_line(insight.text, 10 * _LONGEST_LESSON), sorted(set(map(normal_tag, insight.tags)) - {""})
        if not re.search(r"\w", text) or len(text) > _LONGEST_LESSON:
            return f"it must have 1 to {_LONGEST_LESSON} characters"
        if _FIGURE.search(text):
            return "it quotes a time or a speedup"
        runs = [self._runs[name] for name in dict.fromkeys(map(str.strip, insight.runs)) if name in self._runs]
        runs = [run for run in runs if set(tags) <= set(map(normal_tag, run.characteristics.tags))]
        evidence = [found for run in runs if (found := _support(insight, run))]
        if not evidence:
            return "none of the runs that it cites supports it"
        supporting = [self._runs[each.run] for each in evidence]
        claim = insight.claim.as_shown_by(supporting)
        lesson = Lesson(
            text=text,
            kind=lesson_kind(insight.fault) if insight.fault else "speed",
            family=insight.family if insight.pays and not insight.fault else None,
            conditions=Conditions(
                tags=tuple(dict.fromkeys([*tags, *shared_symptoms(claim, supporting)])),
                gpus=() if insight.fault else tuple(sorted({normal_gpu(each.gpu) for each in evidence})),
                triton=tuple(sorted({release(each.triton) for each in evidence})) * (insight.fault == "compile_error"),
            ),
            evidence=tuple(evidence),
            author=self._author,
            techniques=() if insight.fault else tuple(sorted(claim.techniques)),
        )
        _, same = self._known.get(insight.same_as or 0, ("", None))
        if same and same_claim(same, lesson):
            return Lesson(text=same.text, evidence=lesson.evidence)  # the known lesson gains the evidence
        return lesson


def _support(insight: _Insight, run: RunRecord) -> Evidence | None:
    if insight.fault:
        pairs = (pair for pair in mistakes_of(run) if pair[1].fault.kind == insight.fault)
        return next((fault_evidence(run, *pair) for pair in pairs), None)
    found = insight.claim.evidence_in(run)
    return found if found and found.supports else None
