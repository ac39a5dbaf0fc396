import ast
import difflib
import re
from collections.abc import Iterable, Iterator

from teco.evaluation.harness import replies_of
from teco.evaluation.runner.pool import WorkerPool
from teco.records.errors import TecoError
from teco.records.jobs.protocol import ApiJob, TritonApi
from teco.records.results.learning import MissingApi
from teco.source.statements import root_name
from teco.tools.docs.documents import Passage, parsed

_NAME = re.compile(r"(?<![\w./@-])@?((?:tl|triton|libdevice)(?:\.[A-Za-z_]\w{0,80}){1,6})(?![\w/*-])")
_NOT_CODE = {"py", "md", "rst", "html", "txt", "git", "org", "com", "io", "so", "png", "cc", "yml", "yaml", "whl"}
_CALL_WITH_KEYWORDS = re.compile(r"\b(?:tl|triton)\.[\w.]{1,80}\((?:[^()]|\([^()]{0,200}\)){0,400}\)")


class InstalledApi:
    """The names, signatures and docstrings of the Triton that the worker has installed."""

    def __init__(self, listing: TritonApi) -> None:
        self.version = listing.version
        self._names = listing.names
        self._entries = {entry.name: entry for entry in listing.entries}

    @classmethod
    def read(cls, pool: WorkerPool) -> "InstalledApi":
        outcome = pool.run(ApiJob())
        if not (listings := replies_of(outcome, TritonApi)):
            raise TecoError(f"the worker cannot read Triton's API: {outcome.fault or 'it gave no reply'}")
        return cls(listings[0])

    def passages(self) -> list[Passage]:
        """One for each function, under the first name that exports it."""
        distinct: dict[tuple[str, str], Passage] = {}
        for name, entry in self._entries.items():
            if not entry.doc.startswith("Forwards to"):  # a method that is also a function
                distinct.setdefault((name.rpartition(".")[2], entry.doc), self._passage(name))
        return list(distinct.values())

    def named_in(self, text: str) -> list[Passage]:
        return [self._passage(name) for name in dict.fromkeys(_names_in(text)) if name in self._entries]

    def missing(self, text: str) -> list[MissingApi]:
        """What the text uses and this Triton lacks. Names in modules that the worker did not list are not checked."""
        names = dict.fromkeys(_names_in(_without_comments(text)))
        found = [*filter(None, map(self._missing_name, names)), *self._missing_keywords(text)]
        return list({each.name: each for each in found}.values())

    def _passage(self, name: str) -> Passage:
        entry = self._entries[name]
        doc = re.sub(r"(?m)^\s*:type \w+:.*\n?|:code:", "", entry.doc)
        return Passage(name, f"{name}{entry.signature}\n{doc}".strip(), "api")

    def _missing_name(self, name: str) -> MissingApi | None:
        owner, *parts = name.split(".")
        for part in parts:
            if owner not in self._names:
                break
            if part not in self._names[owner]:
                return MissingApi(f"{owner}.{part}", self._suggestions(owner, parts[-1]))
            owner = f"{owner}.{part}"
        return None

    def _suggestions(self, owner: str, word: str) -> tuple[str, ...]:
        """The same name in another module, then similar names in this one."""
        moved = [name for name in (*self._entries, *self._names) if name.endswith(f".{word}")][:1]
        public = [name for name in self._names[owner] if not name.startswith("_")]
        return (*moved, *(f"{owner}.{name}" for name in _closest(word, public)))[:3]

    def _missing_keywords(self, text: str) -> Iterator[MissingApi]:
        for call in _calls(text):
            entry = self._entries.get(_canonical_name(ast.unparse(call.func)))
            if entry is None or entry.keywords is None:
                continue
            for word in (keyword.arg for keyword in call.keywords):
                if word and not word.startswith("_") and word not in entry.keywords:
                    yield MissingApi(f"{entry.name}({word}=)", tuple(_closest(word, entry.keywords)))


def _closest(word: str, names: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(word, sorted(names), n=3)


def _canonical_name(name: str) -> str:
    return re.sub(r"^libdevice\b", "tl.extra.libdevice", re.sub(r"^triton\.language\b", "tl", name))


def _names_in(text: str) -> Iterator[str]:
    for name in _NAME.findall(text):
        if name.split(".")[1] not in _NOT_CODE and name.rpartition(".")[2] not in _NOT_CODE:
            yield _canonical_name(name)


def _without_comments(text: str) -> str:
    """Working code may well mention a nonexistent name in a comment or a docstring."""
    return re.sub(r"(?s)\"\"\".*?\"\"\"|'''.*?'''|#[^\n]*", "", text) if "def " in text and parsed(text) else text


def _calls(text: str) -> Iterator[ast.Call]:
    """The calls in the text if it is code, or else those that its prose quotes."""
    trees = [tree] if (tree := parsed(text)) else filter(None, map(parsed, _CALL_WITH_KEYWORDS.findall(text)))
    for each in trees:
        yield from (node for node in ast.walk(each) if isinstance(node, ast.Call) and root_name(node.func))
