"""The optimizer's planning tasks: proposing the first strategies, and reviewing each round."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from teco.agents.optimizer.strategist import Branch, Brief, Decision
from teco.agents.prompting import build_prompt, excerpt
from teco.agents.tool_loop import Action, ListTask, ToolError
from teco.llm.client import Prompt
from teco.llm.replies import decoded, listed
from teco.records.run.journal import PassedOver
from teco.records.run.strategy import FAMILIES, Advice, Strategy
from teco.records.text import one_line

_MOST_ADVICE = 3  # more crowds out the model's own ideas
_CONFIDENCE_WORDS = {"low": 0.25, "medium": 0.5, "high": 0.75}


def _numbers(value: Any) -> list[int]:
    """From [0, 2], "0, 2" or ["case 0"]. "all" has none, which means all."""
    return [int(number) for number in re.findall(r"(?<![\d-])\d{1,6}", str(value))]


def _probability(value: Any) -> float:
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        number = float(text.removesuffix("%"))
        if 0 <= number <= 100:
            return number / 100 if number > 1 or text.endswith("%") else number
    return _CONFIDENCE_WORDS.get(text, 0.5)


def _word(value: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(value).strip().lower())


_Numbers = Annotated[list[int], BeforeValidator(_numbers)]
_Id = Annotated[str, BeforeValidator(lambda value: str(value).strip())]


class _Idea(BaseModel):
    name: str = Field(default="", description="Two to four words, in snake_case.")
    family: Annotated[str, BeforeValidator(_word)] = "other"
    idea: str = Field(default="", description="What to change and why it is faster, in at most four sentences.")
    confidence: Annotated[float, BeforeValidator(_probability)] = Field(default=0.5, description="0 to 1.")
    expects: _Numbers = Field(default=[], description="The cases that it should win. Empty means all.")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        data = decoded(data)
        return {key: each for key, each in data.items() if each is not None} if isinstance(data, dict) else data

    def strategy(self, brief: Brief) -> Strategy:
        family = self.family if self.family in FAMILIES else "other"
        expects = tuple(sorted({index for index in self.expects if index < len(brief.workload.cases)}))
        return Strategy(one_line(self.name, 48) or family, family, one_line(self.idea, 1500), self.confidence, expects)


class _Proposal(_Idea):
    # The schema requires more than validation does, since rejecting a reply costs another call.
    model_config = ConfigDict(json_schema_extra={"required": ["name", "family", "idea", "confidence", "expects"]})

    advice: _Numbers = Field(default=[], description="The numbers of the listed experience items that it uses, if any.")


class _Proposals(BaseModel):
    """Submits the strategies, best first."""

    strategies: Annotated[list[_Proposal], BeforeValidator(listed)] = Field(description="The strategies.")


class _Ruling(_Idea):
    model_config = ConfigDict(json_schema_extra={"required": ["action", "confidence"]})

    action: Annotated[Literal["prune", "deepen", "fresh"], BeforeValidator(_word)]
    branch: _Id = Field(default="", description="The branch to prune or deepen.")
    combine_with: _Id = Field(default="", description="A second branch, whose change is to be merged in.")


class _Rulings(BaseModel):
    """Submits this round's decisions. To prune needs only the action, the branch and the confidence."""

    decisions: Annotated[list[_Ruling], BeforeValidator(listed)] = Field(description="The decisions.")


class ProposeTask(ListTask):
    """Asks the model for strategies to speed up the original."""

    prose_form = 'JSON: [{"name": "", "family": "", "idea": "", "confidence": 0.5, "expects": [0]}]'

    def __init__(self, brief: Brief, count: int, advice: Sequence[Advice], taken: Sequence[Strategy]) -> None:
        self._brief, self._count, self._advice, self._taken = brief, count, advice[:_MOST_ADVICE], taken
        self.actions = [Action("propose_strategies", _Proposals, self._propose)]
        self.strategies: list[Strategy] = []
        self._passed_over: list[PassedOver] = []

    def passed_over(self) -> list[PassedOver]:
        return self._passed_over

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        return build_prompt(
            "propose",
            self._brief,
            original=excerpt(self._brief, self._brief.workload.source).text,
            count=self._count,
            advice=self._advice,
            taken=self._taken,
            mistakes=mistakes,
        )

    def settle(self, flawless: bool) -> str:
        return ", ".join(f"{each.name} ({each.family}, {each.confidence:.0%})" for each in self.strategies)

    def _propose(self, arguments: _Proposals) -> str:
        if not any(proposal.idea.strip() for proposal in arguments.strategies):
            raise ToolError("every strategy needs a name, a family and an idea")
        for proposal in arguments.strategies:
            paths = tuple(each.path for number, each in enumerate(self._advice, 1) if number in proposal.advice)
            strategy = replace(proposal.strategy(self._brief), advice=paths)
            if not strategy.idea:
                self._passed_over.append(PassedOver(strategy, None, "it has no idea to write from"))
            elif any(strategy.name == other.name for other in (*self._taken, *self.strategies)):
                self._passed_over.append(PassedOver(strategy, None, "a strategy of that name is tried already"))
            elif len(self.strategies) >= self._count:
                reason = f"the model listed it after the {self._count} that it was asked for, best first"
                self._passed_over.append(PassedOver(strategy, None, reason))
            else:
                self.strategies.append(strategy)
        self.done = True
        return "proposed"


class ReviewTask(ListTask):
    """Asks the model which branches of the search to prune, and which to deepen."""

    prose_form = 'JSON: [{"action": "", "branch": "", "name": "", "family": "", "idea": "", "confidence": 0.5}]'

    def __init__(self, brief: Brief, branches: Sequence[Branch], count: int) -> None:
        self._brief, self._count = brief, count
        self._branches = {branch.id: branch for branch in branches}
        self._decisions: list[Decision] = []
        self._invalid: list[PassedOver] = []
        self.actions = [Action("decide", _Rulings, self._decide)]

    def decisions(self) -> list[Decision]:
        """The prunings, except of branches that a chosen step builds on, and then the most confident steps."""
        steps = self._steps()[: self._count]
        needed = {step.branch for step in steps} | {step.donor for step in steps}
        prunings = {each.branch: each for each in self._decisions if each.action == "prune"}
        return [each for branch, each in prunings.items() if branch not in needed] + steps

    def passed_over(self) -> list[PassedOver]:
        reason = f"the model was asked for {self._count} steps, and is at least as confident of that many others"
        extra = self._steps()[self._count :]
        return self._invalid + [PassedOver(each.strategy, each.branch, reason) for each in extra if each.strategy]

    def _steps(self) -> list[Decision]:
        return sorted((each for each in self._decisions if each.action == "deepen"), key=lambda step: -step.confidence)

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        sources = {
            branch.id: excerpt(self._brief, branch.source).text
            for branch in self._branches.values()
            if branch.source and branch.can_deepen
        }
        return build_prompt(
            "review",
            self._brief,
            original=excerpt(self._brief, self._brief.workload.source).text,
            count=self._count,
            branches=list(self._branches.values()),
            sources=sources,
            standings=list(self._best_per_case()),
            mistakes=mistakes,
        )

    def settle(self, flawless: bool) -> str:
        return ", ".join(
            f"{each.action} {each.branch or 'the original'}" + (f" by {each.strategy.name}" if each.strategy else "")
            for each in self.decisions()
        )

    def _best_per_case(self) -> Iterator[str]:
        for case in range(len(self._brief.roofline_shares)):
            speedups = {name: each.speedups[case] or 0.0 for name, each in self._branches.items() if each.speedups}
            leader, best = max({"the original": 1.0, **speedups}.items(), key=lambda item: item[1])
            yield f"{case}: {leader}, {best:.2f}x, {self._brief.share_in_words(case, best)}"

    def _decide(self, arguments: _Rulings) -> str:
        """Valid decisions are kept even if others are invalid, since asking again costs a call."""
        decisions, problems = [], []
        for ruling in arguments.decisions:
            try:
                decisions.append(self._decision(ruling))
            except ToolError as error:
                problems.append(str(error))
                if ruling.action != "prune":
                    parent = one_line(ruling.branch, 40) or None
                    self._invalid.append(PassedOver(ruling.strategy(self._brief), parent, str(error)))
        if problems and not any(decision.action == "deepen" for decision in decisions):
            raise ToolError("; ".join(problems[:3]))
        self._decisions += [decision for decision in decisions if decision not in self._decisions]
        self.done = True
        return "decided"

    def _decision(self, ruling: _Ruling) -> Decision:
        if ruling.action != "fresh" and ruling.branch not in self._branches:
            raise ToolError(f"there is no branch {one_line(ruling.branch, 40)!r}")
        if ruling.action == "prune":
            return Decision(ruling.branch, "prune", ruling.confidence)
        if not ruling.idea.strip():
            raise ToolError(f"{ruling.action} needs a name, a family and an idea")
        if ruling.action == "fresh":
            return Decision(None, "deepen", ruling.confidence, ruling.strategy(self._brief))
        if not self._branches[ruling.branch].can_deepen:
            raise ToolError(f"{ruling.branch} is closed")
        donor = self._branches.get(ruling.combine_with) if ruling.combine_with != ruling.branch else None
        if donor and not (donor.source and donor.speedups):
            raise ToolError(f"{donor.id} has no working code to combine")
        strategy = ruling.strategy(self._brief)
        return Decision(ruling.branch, "deepen", ruling.confidence, strategy, donor.id if donor else None)
