"""The learner: extracts hypotheses from documentation and kernel source. They stay untested until an experiment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from teco.agents.learner.extraction import hypotheses_in, shows_technique, speed_claims
from teco.knowledge.claims import Hypothesis
from teco.knowledge.storage.cache import LocalCache
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import ModelError
from teco.records.results.learning import ClaimChange, MissingApi
from teco.records.text import one_line
from teco.tools.docs.api import InstalledApi
from teco.tools.docs.documents import Passage
from teco.tools.docs.words import content_words

if TYPE_CHECKING:
    from teco.llm.client import ChatModel

MAX_OPEN_HYPOTHESES = 200
_MOST_CALLS = 6
_PASSAGES_PER_CALL = 5
_KNOWN_PER_CALL = 30


class LearnerAgent:
    """Adds the hypotheses in some passages to the store. Studying them again adds nothing, and reopens nothing."""

    def __init__(self, store: KnowledgeStore, api: InstalledApi, on_status: Callable[[str], None]) -> None:
        self._store, self._api, self._on_status = store, api, on_status
        self._hypotheses = store.hypotheses()
        self.changes: list[ClaimChange] = []
        self.already_known = 0
        self.missing_api: dict[str, MissingApi] = {}
        self.notes: list[str] = []

    def study(self, passages: Sequence[Passage], model: "ChatModel | None") -> None:
        usable = list(self._usable(passages))
        for hypothesis in hypotheses_in(usable):
            # A technique's built-in text may name what this Triton lacks, even where its passage does not.
            if not self._api.missing(hypothesis.text):
                self._add(hypothesis)
        if model:
            self._ask_in_batches(model, usable)

    def _usable(self, passages: Sequence[Passage]) -> Iterator[Passage]:
        """A passage that needs API which is not installed was written for another Triton."""
        for passage in passages:
            missing = self._api.missing(passage.text) if passage.kind != "api" else []
            for each in missing:
                self.missing_api.setdefault(each.name, replace(each, source=passage.source))
            if not missing:
                yield passage

    def _add(self, new: Hypothesis) -> None:
        if any(_same(new, known) for known in self._hypotheses.values()):
            self.already_known += 1
        elif len(self._open_hypotheses()) < MAX_OPEN_HYPOTHESES:
            path = self._store.add_hypothesis(new)
            self._hypotheses[path] = new
            self.changes.append(ClaimChange(path, "added", new.text))
        elif (note := f"{MAX_OPEN_HYPOTHESES} hypotheses are open, so no more are added") not in self.notes:
            self.notes.append(note)

    def _open_hypotheses(self) -> list[Hypothesis]:
        return [each for each in self._hypotheses.values() if each.verdict == "open" and not each.merged_into]

    def _ask_in_batches(self, model: "ChatModel", passages: Sequence[Passage]) -> None:
        read = LocalCache(self._store.path, "studied")
        unread = [each for each in passages if _priority(each) and each.text not in read]
        unread.sort(key=_priority, reverse=True)
        batches = [unread[at : at + _PASSAGES_PER_CALL] for at in range(0, len(unread), _PASSAGES_PER_CALL)]
        for number, batch in enumerate(batches[:_MOST_CALLS], 1):
            if len(self._open_hypotheses()) >= MAX_OPEN_HYPOTHESES:
                return
            self._on_status(f"asking the model, {number} of {min(len(batches), _MOST_CALLS)}")
            try:
                self._ask(model, batch)
            except ModelError as error:
                self.notes.append(f"the model's study ended early: {error}")
                return
            for passage in batch:
                read.put(passage.text)
        if left := sum(map(len, batches[_MOST_CALLS:])):
            self.notes.append(f"the model has not read {left} less promising passages; run this again to go on")

    def _ask(self, model: "ChatModel", passages: Sequence[Passage]) -> None:
        from teco.agents.learner.task import StudyTask
        from teco.agents.tool_loop import converse  # takes seconds to import

        words = {word for passage in passages for word in content_words(passage.text)}
        known = [each.text for each in self._hypotheses.values()]
        known.sort(key=lambda text: -len(words.intersection(content_words(text))))
        task = StudyTask(passages, known[:_KNOWN_PER_CALL], self._api, model.name)
        mistake = converse(model, "study", task, 2, lambda step: None)
        if not task.done:
            raise ModelError(f"it gave no usable answer: {one_line(mistake)}")
        for hypothesis in task.hypotheses:
            self._add(hypothesis)
        self.notes += task.refusals[:5]


def _same(new: Hypothesis, known: Hypothesis) -> bool:
    """The same words, or the same experiment."""
    design = [(each.factor.casefold(), each.control, each.treatment, each.conditions) for each in (new, known)]
    return content_words(new.text) == content_words(known.text) or bool(new.factor and design[0] == design[1])


def _priority(passage: Passage) -> int:
    """Zero for what is not worth a model's time."""
    is_kernel = passage.kind == "code" and "triton.jit" in passage.text
    is_guide = passage.kind == "prose" and len(passage.text) > 80
    return 4 * any(speed_claims(passage)) + 2 * (shows_technique(passage) + is_kernel) + is_guide
