"""Changes to the store, made under its lock.

Each file is replaced whole, and a run or a lesson is written before what is derived from it.
So a writer that is killed leaves only work that the next one notices and finishes.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from teco.knowledge.claims import Evidence, Hypothesis, Lesson, survivor
from teco.knowledge.examples import sheets_of
from teco.knowledge.schema import RunRecord
from teco.knowledge.storage import formats, markdown, patterns
from teco.knowledge.storage.files import DamagedFileError
from teco.knowledge.storage.index import StoreIndex
from teco.knowledge.storage.markdown import MarkdownFile
from teco.knowledge.storage.run_index import RunDigest
from teco.records.errors import InputError
from teco.records.files import is_partial, write_atomically
from teco.records.text import one_line, printable

_GIT_FILES = {
    ".gitignore": "index.json\n.lock\n.*.partial\n",
    ".gitattributes": (
        "# Two branches that each add runs change the same front matter. TECO tidies their union.\n"
        "patterns/*.md merge=union\nlessons/*.md merge=union\nhypotheses/*.md merge=union\n"
    ),
}


@dataclass(frozen=True)
class StoreWriter:
    """One write transaction: `prepare`, any number of changes, then `finish`, which updates patterns and index."""

    index: StoreIndex
    load: Callable[[RunDigest], RunRecord | None]

    def prepare(self) -> None:
        root = self.index.root
        for folder in ("runs", "patterns", "lessons"):
            (root / folder).mkdir(exist_ok=True)
        for name, text in _GIT_FILES.items():
            if not (root / name).exists():
                write_atomically(root / name, text.encode())
        for path in [*self.index.leftovers, *(each.name for each in root.iterdir() if is_partial(each.name))]:
            (root / path).unlink(missing_ok=True)

    def finish(self) -> None:
        if self.index.outdated:
            self._update_patterns()
        self.index.save()

    def write_run(self, run: RunRecord) -> str:
        content = formats.run_bytes(run)
        earlier = self.index.runs.get(run.run_id)
        path = earlier.path if earlier else self._free_path(f"runs/{run.run_id}", ".json")
        replaced = earlier and self.load(earlier)
        self._write(path, content)
        self._write_pages(replaced, run)
        if path in self.index.damaged:
            raise InputError(f"The run was written, but cannot be read back: {path}: {self.index.damaged[path]}")
        return path

    def add_claim(self, claim: Lesson | Hypothesis) -> str:
        claim = _checked(claim)
        folder = "lessons" if isinstance(claim, Lesson) else "hypotheses"
        text = printable(claim.text).strip()
        words = _normal_text(text)
        if not words:
            raise InputError("A lesson or hypothesis needs some text.")
        for path, known in self.index.digests[folder].items():
            if _normal_text(known["text"]) == words:
                path = self._survivor(path)
                self.change_claim(path, claim.evidence)
                return path
        # The name depends on the text alone, so that two stores that learn the same thing agree on it.
        slug = "-".join(re.findall(r"[a-z0-9]+", words)[:7])[:60] or "note"
        path = self._free_path(f"{folder}/{slug}-{hashlib.sha256(words.encode()).hexdigest()[:8]}", ".md")
        fields = formats.claim_fields(claim)
        fields = {name: value for name, value in fields.items() if value not in (None, "") or name == "reason"}
        fields = {name: value for name, value in fields.items() if value or name != "techniques"}
        (self.index.root / folder).mkdir(exist_ok=True)
        # Quoted conflict markers are indented, or the file would be taken for an unresolved merge.
        body = re.sub(r"(?m)^(?=<{7})", " ", f"\n{text}\n")
        self._write_document(path, MarkdownFile(body).updated(fields))
        return path

    def change_claim(self, path: str, evidence: Sequence[Evidence], kind: Any = None, **changes: str) -> None:
        document, claim = self._read_claim(path, kind)
        values: dict[str, Any] = {**changes, "evidence": (*claim.evidence, *evidence)}
        changed = _checked(replace(claim, **values))
        before, after = formats.claim_fields(claim), formats.claim_fields(changed)
        if fields := {name: value for name, value in after.items() if value != before[name]}:
            self._write_document(path, document.updated({"format_version": after["format_version"], **fields}))

    def merge_claims(self, duplicate: str, into: str) -> None:
        _, claim = self._read_claim(duplicate)
        self._read_claim(into, type(claim))
        into = self._survivor(into)
        if into == duplicate:
            raise InputError(f"{duplicate} cannot be merged into itself.")
        self.change_claim(into, claim.evidence)  # first, so that a kill in between loses nothing
        status = {"status": "merged"} if isinstance(claim, Lesson) else {}
        self.change_claim(duplicate, (), merged_into=into, **status)

    def restore_pages(self) -> None:
        for digest in self.index.runs.latest():
            if digest.example_rows and (run := self.load(digest)):
                self._write_pages(None, run)

    def _write_pages(self, replaced: RunRecord | None, run: RunRecord) -> None:
        """A page that is not as TECO wrote it holds someone's words, and stays."""
        old, new = ({each.path: each.page().encode() for each in sheets_of(record)} for record in (replaced, run))
        for path in old | new:
            file = self.index.root / path
            if file.exists() and file.read_bytes() != old.get(path):
                continue
            if path in new:
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, new[path], durable=False)
            else:
                file.unlink(missing_ok=True)

    def _survivor(self, path: str) -> str:
        known = self.index.digests[path.partition("/")[0]]
        return survivor(path, {name: digest["merged_into"] for name, digest in known.items()})

    def _read_claim(self, path: str, kind: Any = None) -> tuple[MarkdownFile, Lesson | Hypothesis]:
        found = formats.CLAIM_FOLDERS.get(path.partition("/")[0])
        if found is None or kind not in (None, found) or path not in self.index.stamps:
            name = kind.__name__.lower() if kind else "lesson or hypothesis"
            raise InputError(f"There is no {name} '{one_line(path)}' in {self.index.root}.")
        try:
            document = MarkdownFile.read(self.index.root / path)
            return document, formats.parse_claim(found, self.index.root / path, document)
        except DamagedFileError as error:
            raise InputError(f"{path} is left alone: {error}") from error

    def _update_patterns(self) -> None:
        files = self.index.patterns()
        for family, gpu in sorted(self.index.outdated):
            fields = patterns.front_matter(family, gpu, self.index.runs, self.load)
            paths = [path for path, each in files.items() if (each.family, each.gpu) == (family, gpu)]
            for path in paths:
                try:
                    document = MarkdownFile.read(self.index.root / path)
                except DamagedFileError:  # damaged just now, by an editor or by git, which take no lock
                    continue
                if (updated := document.updated(fields)) != document:
                    self._write(path, updated.to_bytes())
            taken = any(patterns.pattern_key(path) == (family, gpu) for path in (*self.index.damaged, *files))
            if not paths and not taken and patterns.has_news(fields):
                document = formats.new_pattern(family, gpu).updated(fields)
                self._write(patterns.pattern_path(family, gpu), document.to_bytes())
        self.index.outdated.clear()

    def _free_path(self, stem: str, suffix: str) -> str:
        """A damaged file of the wanted name may hold someone's work, so the new one goes beside it."""
        names = (f"{stem}{f'~{copy}' if copy else ''}{suffix}" for copy in itertools.count())
        return next(name for name in names if name not in self.index.stamps)

    def _write_document(self, path: str, document: MarkdownFile) -> None:
        content = document.to_bytes()
        if len(content) > markdown.LIMIT_MB * 2**20:
            raise InputError(f"{path} would be larger than the limit of {markdown.LIMIT_MB} MB.")
        self._write(path, content)

    def _write(self, path: str, content: bytes) -> None:
        write_atomically(self.index.root / path, content)
        self.index.reread(path)


def _checked(claim: Lesson | Hypothesis) -> Lesson | Hypothesis:
    valid = formats.checked_claim(claim)
    return replace(valid, evidence=tuple(dict.fromkeys(valid.evidence)))


def _normal_text(text: str) -> str:
    """The text without what does not change its meaning. Operators stay: `n < 16` is not `n > 16`."""
    return " ".join(text.casefold().split()).rstrip(".")
