"""index.json: a summary (digest) of every file in the store, so that only changed files are parsed again.

It is a cache and no part of the format. On every use, each entry is checked against its file's stamp (see `_stamp`).
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from teco.knowledge.claims import Conditions, Evidence, Hypothesis, Lesson
from teco.knowledge.schema import FORMAT_VERSION
from teco.knowledge.storage.files import DamagedFileError, check_format
from teco.knowledge.storage.patterns import PatternDigest, pattern_key
from teco.knowledge.storage.patterns import pattern_path as pattern_path  # released under this module
from teco.knowledge.storage.run_index import RunDigest, RunIndex, Totals
from teco.records.codec import encode
from teco.records.files import is_partial, write_atomically
from teco.records.text import one_line

INDEX_NAME = "index.json"
_MARKDOWN_FOLDERS = ("patterns", "lessons", "hypotheses")
_SUFFIXES = {"runs": ".json", **dict.fromkeys(_MARKDOWN_FOLDERS, ".md")}
_LAYOUT = 3  # raise it whenever a digest or a claim's fields change, and every index is rebuilt


@dataclass(frozen=True)
class SkippedFile:
    """A file that was skipped and left alone."""

    path: str
    message: str

    def __str__(self) -> str:
        return one_line(f"{self.path}: {self.message}", 400)


@dataclass
class StoreIndex:
    """The contents of index.json in memory, which `refresh` brings up to date with the files."""

    root: Path
    stamps: dict[str, int] = field(default_factory=dict)
    runs: RunIndex = field(default_factory=RunIndex)
    digests: dict[str, dict[str, Any]] = field(default_factory=lambda: {folder: {} for folder in _MARKDOWN_FOLDERS})
    damaged: dict[str, str] = field(default_factory=dict)
    # GPUs and families whose front matter may lag behind the runs. The next writer brings it up to date.
    outdated: set[tuple[str, str]] = field(default_factory=set)
    changed: bool = True  # since it was loaded or saved
    leftovers: list[str] = field(default_factory=list)  # temporary files of writers, killed or still running

    @classmethod
    def load(cls, root: Path) -> "StoreIndex":
        """What index.json holds, or an empty index if it is missing, broken or of another layout."""
        path = root / INDEX_NAME
        try:
            text = path.read_bytes()
            if version := re.search(rb'"format_version":\s*([0-9]+)', text):
                check_format(path, version[1].decode(), ", run `teco rebuild-index` to replace this cache")
        except (OSError, DamagedFileError):
            return cls(root)
        first_line, *lines = text.split(b"\n")
        if first_line != _first_line(memoryview(text)[len(first_line) + 1 :]) or not lines:
            return cls(root)
        data = json.loads(lines[0].removeprefix(b'"summary":').removesuffix(b","))
        runs = RunIndex(
            dict(zip(data["run_paths"], lines[2:-2:2], strict=False)),
            data["copies"],
            {tuple(row[:4]): Totals._make(row) for row in data["totals"]},
            data["advice"],
        )
        outdated = set(map(tuple, data["outdated"]))
        return cls(root, data["stamps"], runs, data["digests"], data["damaged"], outdated, changed=False)

    def save(self) -> None:
        """One JSON document, in lines that `load` can take apart without parsing them all."""
        summary = {
            "stamps": self.stamps,
            "digests": self.digests,
            "damaged": self.damaged,
            "outdated": sorted(self.outdated),
            "run_paths": list(self.runs.lines),
            "copies": self.runs.copies,
            "totals": list(self.runs.totals.values()),
            "advice": self.runs.advice,
        }
        parts = json.dumps(summary, separators=(",", ":")).encode(), b"\n,\n".join(self.runs.lines.values())
        content = b'"summary":%b,\n"runs":[\n%b\n]}\n' % parts
        write_atomically(self.root / INDEX_NAME, _first_line(content) + b"\n" + content, durable=False)
        self.changed = False

    def refresh(self) -> None:
        """Reads again whatever was added or changed, and forgets what is gone."""
        self.leftovers = []
        stamps = dict(self._scan())
        if stamps == self.stamps:
            return
        for path in self.stamps.keys() - stamps.keys():
            self._forget(path)
        for path in sorted(path for path, stamp in stamps.items() if self.stamps.get(path) != stamp):
            self._read(path, stamps[path])

    def reread(self, path: str) -> None:
        self._read(path, _stamp((self.root / path).stat()))

    def patterns(self) -> dict[str, PatternDigest]:
        return {path: PatternDigest._make(row) for path, row in sorted(self.digests["patterns"].items())}

    def lessons(self) -> dict[str, Lesson]:
        return {path: Lesson(**_claim_values(data)) for path, data in sorted(self.digests["lessons"].items())}

    def hypotheses(self, verdict: str | None = None) -> dict[str, Hypothesis]:
        return {
            path: Hypothesis(**_claim_values(data))
            for path, data in sorted(self.digests["hypotheses"].items())
            if verdict in (None, data["verdict"])
        }

    def problems(self) -> tuple[SkippedFile, ...]:
        return tuple(SkippedFile(path, message) for path, message in sorted(self.damaged.items()))

    def _scan(self) -> Iterator[tuple[str, int]]:
        for folder, suffix in _SUFFIXES.items():
            try:
                descriptor = os.open(self.root / folder, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                continue
            try:
                for name in os.listdir(descriptor):  # noqa: PTH208 (pathlib is three times slower here)
                    if name[0] == ".":
                        self.leftovers += [f"{folder}/{name}"] * is_partial(name)
                    elif (lower := name.lower()).endswith(suffix) and lower != "readme.md":
                        try:
                            yield f"{folder}/{name}", _stamp(os.stat(name, dir_fd=descriptor))
                        except OSError:  # a dangling link, or just deleted: reading it will say which
                            yield f"{folder}/{name}", 0
            finally:
                os.close(descriptor)

    def _read(self, path: str, stamp: int) -> None:
        self._forget(path)
        try:
            digest = _digest(self.root, path)
        except DamagedFileError as error:
            self.damaged[path] = str(error)
        else:
            if isinstance(digest, RunDigest):
                self._mark_outdated(self.runs.get(digest.run_id), digest)  # it may replace a copy of the same run
                self.runs.add(digest)
            else:
                self.digests[path.partition("/")[0]][path] = digest
            if isinstance(digest, PatternDigest):
                self.outdated.add((digest.family, digest.gpu))
        self.stamps[path] = stamp

    def _forget(self, path: str) -> None:
        if run := self.runs.at(path):
            self.runs.remove(run)
            self._mark_outdated(run, self.runs.get(run.run_id))
        if pattern := self.digests["patterns"].get(path):
            self.outdated.add((pattern[0], pattern[1]))
        elif key := path.startswith("patterns/") and pattern_key(path):  # a damaged one may be made anew
            self.outdated.add(key)
        self.stamps.pop(path, None)
        for table in (self.damaged, *self.digests.values()):
            table.pop(path, None)
        self.changed = True

    def _mark_outdated(self, *runs: RunDigest | None) -> None:
        for run in filter(None, runs):
            self.outdated.update((family, run.gpu) for family, _, _ in run.attempts)
            self.outdated.update(filter(None, (pattern_key(advised) for advised, _ in run.advice)))


def _claim_values(digest: dict[str, Any]) -> dict[str, Any]:
    """Digests were checked when they were made. Decoding them with checks would slow every query."""
    conditions: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in digest["conditions"].items()
    }
    evidence = tuple(Evidence(**each) for each in digest["evidence"])
    lists = {name: tuple(value) for name, value in digest.items() if isinstance(value, list)}
    return digest | lists | {"conditions": Conditions(**conditions), "evidence": evidence}


def _first_line(content: bytes | memoryview) -> bytes:
    return b'{"format_version": %d, "layout": %d, "checksum": %d,' % (FORMAT_VERSION, _LAYOUT, zlib.crc32(content))


def _stamp(status: os.stat_result) -> int:
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino))


def _digest(root: Path, path: str) -> Any:
    # The parsers take longer to import than a whole query of a fresh index.
    from teco.knowledge.storage import formats, markdown

    folder = path.partition("/")[0]
    if not (root / path).is_file():
        raise DamagedFileError("not a file")
    if folder == "runs":
        return RunDigest.of(path, formats.read_run(root / path))
    document = markdown.MarkdownFile.read(root / path)
    if folder == "patterns":
        return formats.parse_pattern(root / path, document)
    return encode(formats.parse_claim(formats.CLAIM_FOLDERS[folder], root / path, document))
