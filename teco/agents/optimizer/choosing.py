"""Asks the model which of the store's worked examples apply, which rules judge badly on an unfamiliar kernel."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from teco.agents.optimizer.strategist import Brief
from teco.agents.prompting import build_prompt, excerpt
from teco.agents.tool_loop import Action, ListTask, ToolError, converse
from teco.knowledge.examples import ExampleSheet
from teco.knowledge.retrieval.recall import MAX_ADVICE
from teco.llm.client import ChatModel, Prompt
from teco.llm.replies import listed
from teco.records.errors import ModelError
from teco.records.text import one_line

_STEPS = 2


class _Match(BaseModel):
    evidence: str = Field(default="", description="The lines of the kernel that have the waste, and what it costs.")
    number: int = Field(description="The example's number.")


def _matches(value: Any) -> list[Any]:
    """Also from bare numbers, and from null."""
    return [each if isinstance(each, dict) else {"number": each} for each in listed(value) if each is not None]


class _Matches(BaseModel):
    """Submits the examples that apply, best first. The list may be empty."""

    examples: Annotated[list[_Match], BeforeValidator(_matches)] = Field(description="The examples.")


class ChooseTask(ListTask):
    """Asks the model which examples of a shortlist apply to the kernel."""

    prose_form = 'JSON: {"examples": [{"evidence": "", "number": 1}]}'

    def __init__(self, brief: Brief, shortlist: Sequence[ExampleSheet]) -> None:
        self._brief, self._shortlist = brief, shortlist
        self.actions = [Action("choose_examples", _Matches, self._choose)]
        self.chosen: list[ExampleSheet] = []

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        original = excerpt(self._brief, self._brief.workload.source).text
        values = {"original": original, "examples": self._shortlist, "most": MAX_ADVICE, "mistakes": mistakes}
        return build_prompt("choose", self._brief, **values)

    def settle(self, flawless: bool) -> str:
        return ", ".join(each.technique for each in self.chosen) or "none applies" * self.done

    def _choose(self, arguments: _Matches) -> str:
        if wrong := [each.number for each in arguments.examples if not 1 <= each.number <= len(self._shortlist)]:
            raise ToolError(f"there is no example {wrong[0]}")
        by_family: dict[str, ExampleSheet] = {}
        for sheet in (self._shortlist[each.number - 1] for each in arguments.examples):
            by_family.setdefault(sheet.family, sheet)
        self.chosen, self.done = list(by_family.values())[:MAX_ADVICE], True
        return "chosen"


def choose_examples(
    model: ChatModel, brief: Brief, shortlist: Sequence[ExampleSheet], on_step: Callable[[str], None]
) -> list[ExampleSheet]:
    """At most one of each family. Raises ModelError if the model gives no usable answer."""
    task = ChooseTask(brief, shortlist)
    mistake = converse(model, "choose examples", task, _STEPS, on_step)
    if not task.done:
        raise ModelError(f"the model gave no usable answer: {one_line(mistake)}")
    return task.chosen
