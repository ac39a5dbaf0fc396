"""The store's worked examples, as a model asks for them while it writes."""

from dataclasses import dataclass

from teco.knowledge.store import KnowledgeStore
from teco.records.errors import TecoError

_RESULTS = 4


@dataclass(frozen=True)
class ExampleSearch:
    """Its answers are text for a prompt, and it never raises TecoError."""

    store: KnowledgeStore
    gpu: str

    def query(self, tags: str) -> str:
        try:
            answer = self.store.query(self.gpu, tags.split(","), limit=_RESULTS)
        except TecoError as error:
            return f"Not available: {error}"
        found = [f"- {each.path}: {each.summary()}" for each in answer.examples]
        return "\n".join(found) or " ".join(["No example has any of those tags.", *answer.notes])

    def open(self, path: str) -> str:
        try:
            return self.store.example(path).page()
        except TecoError as error:
            return f"Not available: {error}"
