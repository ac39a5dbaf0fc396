import contextlib
import difflib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from teco.hardware.gpus import Gpu
from teco.knowledge.claims import Evidence, Hypothesis, HypothesisVerdict, Lesson, LessonStatus
from teco.knowledge.examples import ExampleSheet
from teco.knowledge.names import gpu_name, normal_tag
from teco.knowledge.retrieval.fit import KernelAsked
from teco.knowledge.retrieval.query import Answer, answer
from teco.knowledge.retrieval.ranking import Question, similar_runs
from teco.knowledge.retrieval.shelf import ExampleShelf
from teco.knowledge.schema import KernelCharacteristics, Recall, RunRecord, Shape
from teco.knowledge.storage.files import DamagedFileError, locked
from teco.knowledge.storage.index import INDEX_NAME, SkippedFile, StoreIndex
from teco.knowledge.storage.run_index import RunDigest
from teco.records.calls import Call
from teco.records.errors import InputError, TecoError
from teco.records.text import one_line

if TYPE_CHECKING:
    from teco.knowledge.storage.writer import StoreWriter
    from teco.records.profile import Finding


@dataclass(frozen=True)
class StoreContents:
    runs: int
    patterns: int
    lessons: int
    hypotheses: int
    problems: tuple[SkippedFile, ...]


class KnowledgeStore:
    """A folder of runs, patterns, lessons and hypotheses, with the methods to query and change it.

    Every call sees the files as they are now. Reading creates nothing, but repairs an existing index.
    Parsers, writers and numpy are imported where they are used, which keeps `teco query` quick.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index: StoreIndex | None = None
        self._records: dict[str, tuple[int, RunRecord]] = {}  # by path, with the file's stamp
        self._thread_lock = threading.RLock()

    def record_run(self, run: RunRecord) -> str:
        """Writes the run, replacing any of the same id, and updates its patterns. Returns its path."""
        with self._writing() as writer:
            return writer.write_run(run)

    def find_run(self, run_id: str) -> RunRecord:
        """The id `latest` names the most recent `teco optimize` run."""
        with self._reading() as index:
            if run_id == "latest":
                found = next((run for run in index.runs.latest() if run.kind == "optimize"), None)
            else:
                found = index.runs.get(run_id)
            if found and (record := self._load(index, found)):
                return record
            if damage := index.damaged.get(f"runs/{run_id}.json"):
                raise InputError(f"Cannot read {self.path / 'runs' / run_id}.json: {damage}")
            near = difflib.get_close_matches(run_id[:200], [run.run_id for run in index.runs.latest()], n=3)
            hint = f" Did you mean {' or '.join(near)}?" if near else ""
            raise InputError(f"There is no run '{one_line(run_id, 80)}' in {self.path}.{hint}")

    def runs(self, limit: int | None = None) -> list[RunRecord]:
        """The latest first."""
        with self._reading() as index:
            latest = itertools.islice(index.runs.latest(), limit)
            return [record for run in latest if (record := self._load(index, run))]

    def query(
        self,
        gpu: Gpu | str,
        tags: Sequence[str] = (),
        *,
        triton_version: str | None = None,
        all_gpus: bool = False,
        limit: int = 10,
        like: KernelAsked | None = None,
    ) -> Answer:
        with self._reading() as index:
            return answer(index, gpu, tags, triton_version, all_gpus, limit, self._shelf(index), like)

    def example(self, path: str) -> ExampleSheet:
        """`path` is as a query or recall gave it."""
        with self._reading() as index:
            if sheet := self._shelf(index).find(path):
                return sheet
        raise InputError(f"There is no example '{one_line(path, 200)}' in {self.path} or in the starter store.")

    def recall(
        self,
        gpu: Gpu | str,
        triton_version: str,
        characteristics: KernelCharacteristics,
        fingerprint: str,
        calls: Sequence[Call],
        findings: Sequence["Finding"] = (),
        target: str = "",
    ) -> Recall:
        """What a new run should know. `findings` are its diagnosis, and `target` is its function's name."""
        from teco.knowledge.retrieval import recall

        tags = tuple(map(normal_tag, characteristics.tags))
        question = Question(gpu_name(gpu), triton_version, tags, characteristics)
        with self._reading() as index:
            own = [run for run in index.runs.latest(fingerprint) if run.fingerprint == fingerprint]
            similar = similar_runs(index.runs, question)
            others = [(run, match) for run, match in similar if run.fingerprint != fingerprint]
            load = functools.partial(self._load, index)
            shelf, shapes = self._shelf(index), [Shape.of(call) for call in calls]
            return Recall(
                advice=recall.choose_advice(index, question, similar, findings, shelf),
                configs=recall.choose_configs(own, others, question, shapes, load, target),
                winners=recall.choose_winners(own, question, load),
                track_records=recall.track_records(shelf),
                has_examples=bool(shelf.examples),
                correction=recall.choose_correction(index, question, load),
            )

    def shortlist(
        self, gpu: str, triton_version: str, characteristics: KernelCharacteristics, findings: Sequence["Finding"]
    ) -> list[ExampleSheet]:
        """The examples among which a model chooses."""
        from teco.knowledge.retrieval import recall

        question = Question(gpu_name(gpu), triton_version, kernel=characteristics, findings=findings)
        with self._reading() as index:
            return recall.choose_shortlist(index, question, self._shelf(index))

    def problems(self) -> tuple[SkippedFile, ...]:
        """The files that every other call skips. Show them to the user."""
        with self._reading() as index:
            return index.problems()

    def rebuild_index(self) -> StoreContents:
        """Reads every file again, brings every pattern's front matter up to date, and restores examples' pages."""
        with self._thread_lock:
            self._index = StoreIndex(self.path)
            with self._writing() as writer:
                index = writer.index
                writer.restore_pages()
            counts = {folder: len(digests) for folder, digests in index.digests.items()}
            return StoreContents(runs=len(index.runs), problems=index.problems(), **counts)

    def lessons(self) -> dict[str, Lesson]:
        """By path, whatever their status."""
        with self._reading() as index:
            return index.lessons()

    def hypotheses(self) -> dict[str, Hypothesis]:
        """By path, whatever their verdict."""
        with self._reading() as index:
            return index.hypotheses()

    def add_lesson(self, lesson: Lesson) -> str:
        """Returns its path. If a lesson with the same text exists, that one gains the evidence instead."""
        with self._writing() as writer:
            return writer.add_claim(lesson)

    def add_hypothesis(self, hypothesis: Hypothesis) -> str:
        """As `add_lesson`, so studying a source again never reopens what an experiment has settled."""
        with self._writing() as writer:
            return writer.add_claim(hypothesis)

    def add_evidence(self, path: str, evidence: Sequence[Evidence]) -> None:
        """`path` names a lesson or a hypothesis."""
        with self._writing() as writer:
            writer.change_claim(path, evidence)

    def mark_lesson(self, path: str, status: LessonStatus, reason: str, evidence: Sequence[Evidence] = ()) -> None:
        with self._writing() as writer:
            writer.change_claim(path, evidence, Lesson, status=status, reason=reason)

    def mark_hypothesis(
        self, path: str, verdict: HypothesisVerdict, reason: str, evidence: Sequence[Evidence] = ()
    ) -> None:
        with self._writing() as writer:
            writer.change_claim(path, evidence, Hypothesis, verdict=verdict, reason=reason)

    def merge(self, duplicate: str, into: str) -> None:
        """Merges two lessons or two hypotheses. The duplicate's file stays, and points to the other."""
        with self._writing() as writer:
            writer.merge_claims(duplicate, into)

    def _shelf(self, index: StoreIndex) -> ExampleShelf:
        return ExampleShelf(index, functools.partial(self._load, index))

    def _refreshed(self) -> StoreIndex:
        self._index = self._index or StoreIndex.load(self.path)
        self._index.refresh()
        return self._index

    @contextlib.contextmanager
    def _reading(self) -> Iterator[StoreIndex]:
        with self._thread_lock:
            try:
                index = self._refreshed()
            except OSError as error:
                raise InputError(f"Cannot read the knowledge store {self.path}: {error}") from error
            # No lock is needed: whichever index ends up on disk is checked against the files when used.
            with contextlib.suppress(OSError):  # the store may be read-only
                if index.changed and (self.path / INDEX_NAME).exists():
                    index.save()
            yield index

    @contextlib.contextmanager
    def _writing(self) -> Iterator["StoreWriter"]:
        from teco.knowledge.storage.writer import StoreWriter

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._thread_lock, locked(self.path):
                index = self._refreshed()
                writer = StoreWriter(index, functools.partial(self._load, index))
                writer.prepare()
                yield writer
                writer.finish()
        except OSError as error:
            raise TecoError(f"Cannot write to the knowledge store {self.path}: {error}") from error

    def _load(self, index: StoreIndex, run: RunDigest) -> RunRecord | None:
        from teco.knowledge.storage.formats import read_run

        stamp = index.stamps[run.path]
        if run.path not in self._records or self._records[run.path][0] != stamp:
            try:
                self._records[run.path] = stamp, read_run(self.path / run.path)
            except DamagedFileError:  # damaged since the index was refreshed; the next refresh reports it
                return None
        return self._records[run.path][1]
