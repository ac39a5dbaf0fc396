from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from teco.agents.prompting import build_prompt
from teco.agents.tool_loop import Action, ListTask
from teco.knowledge.claims import Conditions, Hypothesis
from teco.knowledge.names import known_family, normal_tag
from teco.knowledge.vocabulary import TAGS
from teco.llm.client import Prompt
from teco.llm.replies import listed
from teco.records.run.strategy import FAMILIES
from teco.records.text import one_line
from teco.tools.docs.api import InstalledApi
from teco.tools.docs.documents import Passage

_MOST_HYPOTHESES = 4
_SHORTEST_QUOTE = 10


class _Guess(BaseModel):
    text: str = Field(description="What is faster than what, where and why, in your own words. One or two sentences.")
    passage: int = Field(description="The number of the passage that suggests it.")
    quote: str = Field(description="A few words, copied exactly from that passage.")
    factor: str = Field(description="The one thing to change: a knob's name, or a rewrite in a few words.")
    family: str = "other"
    control: int | None = Field(default=None, description="For a knob: the value that should be slower.")
    treatment: int | None = Field(default=None, description="For a knob: the value that should be faster.")
    tags: Annotated[list[str], BeforeValidator(listed)] = Field(default=[], description="What a kernel must be like.")


class _Guesses(BaseModel):
    """Submits the hypotheses, best first. An empty list is a good answer."""

    hypotheses: Annotated[list[_Guess], BeforeValidator(listed)] = Field(description="The hypotheses.")


class StudyTask(ListTask):
    """Asks the model for hypotheses from a few passages. Each must quote its passage, and use API that exists."""

    prose_form = 'JSON: [{"text": "", "passage": 1, "quote": "", "factor": "", "family": "", "tags": []}]'

    def __init__(self, passages: Sequence[Passage], known: Sequence[str], api: InstalledApi, author: str) -> None:
        self._passages, self._known, self._api, self._author = dict(enumerate(passages, 1)), known, api, author
        self.actions = [Action("record_hypotheses", _Guesses, self._record)]
        self.hypotheses: list[Hypothesis] = []
        self.refusals: list[str] = []

    def prompt(self, mistakes: Sequence[str]) -> Prompt:
        return build_prompt(
            "study",
            None,
            passages=list(self._passages.values()),
            known=self._known,
            triton_version=self._api.version,
            tags=sorted(TAGS),
            every_family=FAMILIES,
            mistakes=mistakes,
        )

    def settle(self, flawless: bool) -> str:
        return f"{len(self.hypotheses)} hypotheses"

    def _record(self, arguments: _Guesses) -> str:
        for guess in arguments.hypotheses:
            if objection := self._objection(guess):
                self.refusals.append(f"refused the model's hypothesis '{one_line(guess.text, 60)}': {objection}")
            elif len(self.hypotheses) < _MOST_HYPOTHESES:
                self.hypotheses.append(self._hypothesis(guess))
        self.done = True
        return "recorded"

    def _objection(self, guess: _Guess) -> str | None:
        passage, quote = self._passages.get(guess.passage), normal_tag(guess.quote)
        if not normal_tag(guess.text) or not normal_tag(guess.factor):
            return "it needs a text and a factor"
        if passage is None or len(quote) < _SHORTEST_QUOTE or quote not in normal_tag(passage.text):
            return "its quote is not in the passage that it cites"
        if missing := self._api.missing(f"{guess.text}\n{guess.factor}"):
            return f"Triton {self._api.version} has no {missing[0]}"
        return None

    def _hypothesis(self, guess: _Guess) -> Hypothesis:
        return Hypothesis(
            text=one_line(guess.text, 500),
            source=self._passages[guess.passage].source,
            family=known_family(guess.family),
            conditions=Conditions(tuple(sorted(TAGS.intersection(map(normal_tag, guess.tags))))),
            factor=one_line(guess.factor, 120),
            control=guess.control,
            treatment=guess.treatment,
            author=self._author,
        )
