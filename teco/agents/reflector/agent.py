from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from teco.agents.reflector.fault_lessons import STATISTICS, fault_lessons, mistakes_of
from teco.agents.reflector.speed_lessons import (
    SpeedClaim,
    contradicted_by_runs,
    rewriting_families,
    same_claim,
    speed_lessons,
    standing,
)
from teco.knowledge.claims import Evidence, Lesson, survivor
from teco.knowledge.names import normal_gpu
from teco.knowledge.retrieval.ranking import Question, claim_match
from teco.knowledge.schema import RunRecord
from teco.knowledge.storage.cache import LocalCache
from teco.knowledge.storage.run_index import RunDigest
from teco.knowledge.store import KnowledgeStore
from teco.records.errors import ModelError
from teco.records.results.learning import ClaimChange
from teco.records.text import one_line
from teco.tools.docs.words import content_words

if TYPE_CHECKING:
    from teco.llm.client import ChatModel

MAX_LESSONS = 200  # active ones; beyond that, only evidence is added
_RULES_PER_RUN = 3
_MOST_EVIDENCE = 30  # for one lesson, of one kind of timing, and for or against
_RECENT_RUNS = 100  # what a new run is compared with
_RUNS_PER_CALL = 4
_KNOWN_PER_CALL = 15
_TIMINGS = ("measured", "estimated", None)


def reflect_after_run(store: KnowledgeStore, run: RunRecord, model: "ChatModel | None") -> tuple[str, ...]:
    """For a run that is in the store. Returns the paths of the lessons that it added or changed."""
    recent = [each for each in store.runs(_RECENT_RUNS) if each.run_id != run.run_id]
    reflector = ReflectorAgent(store, [run, *recent])
    reflector.reflect([run], model, most_calls=1)
    return tuple(change.path for change in reflector.changes)


class ReflectorAgent:
    """Adds, merges and updates the store's lessons. A second pass over the same runs changes nothing."""

    def __init__(self, store: KnowledgeStore, runs: Sequence[RunRecord]) -> None:
        """`runs` are all that statistics are drawn from, the latest first."""
        self._store = store
        self._runs = {run.run_id: run for run in reversed(runs)}
        self._digests = {run.run_id: RunDigest.of("", run) for run in runs}
        self._lessons = store.lessons()
        self._compared: dict[str, Lesson] = {}  # each as it was when last compared with the runs
        self._changes: dict[str, ClaimChange] = {}
        self.notes: list[str] = []

    @property
    def changes(self) -> tuple[ClaimChange, ...]:
        return tuple(self._changes.values())

    def reflect(self, runs: Sequence[RunRecord], model: "ChatModel | None", most_calls: int) -> None:
        """`runs` are those to learn from, the latest first."""
        self._merge_duplicates()
        rules: dict[str, Lesson] = {}
        for lesson in (each for run in reversed(runs) for each in fault_lessons(run)[:_RULES_PER_RUN]):
            earlier = rules[lesson.text].evidence if lesson.text in rules else ()
            rules[lesson.text] = replace(lesson, evidence=(*earlier, *lesson.evidence))
        for lesson in sorted(rules.values(), key=lambda each: -len(each.evidence)):
            self._add(lesson)
        self._compare_with_runs()  # first, so that runs which a lesson already explains start no other
        names = {run.run_id for run in runs}
        for lesson in speed_lessons(list(self._runs.values())):
            if any(each.supports and each.run in names for each in lesson.evidence) and not self._is_explained(lesson):
                self._add(lesson)
                self._compare_with_runs()
        if model:
            self._ask_in_batches(model, runs, most_calls)
            self._compare_with_runs()

    def _add(self, lesson: Lesson) -> None:
        words = content_words(lesson.text)
        if path := next((path for path, each in self._lessons.items() if content_words(each.text) == words), None):
            self._add_evidence(self._survivor(path), lesson.evidence)
        elif sum(each.status == "active" for each in self._lessons.values()) < MAX_LESSONS:
            evidence = self._new_evidence((), lesson.evidence)
            self._changed(ClaimChange(self._store.add_lesson(replace(lesson, evidence=evidence)), "added", lesson.text))
        else:
            self._note(f"the store has {MAX_LESSONS} active lessons, so no more are added; retire or delete some")

    def _add_evidence(self, path: str, evidence: Sequence[Evidence]) -> None:
        """A status changes only with new evidence, so one that a person has set stays until then."""
        lesson = self._lessons[path]
        if lesson.status == "retired" or not (new := self._new_evidence(lesson.evidence, evidence)):
            return
        contradicted, count = standing(replace(lesson, evidence=(*lesson.evidence, *new)))
        if contradicted and lesson.status == "active":
            self._store.mark_lesson(path, "contradicted", count, new)
            self._changed(ClaimChange(path, "contradicted", lesson.text))
        elif not contradicted and contradicted_by_runs(lesson):
            self._store.mark_lesson(path, "active", "", new)
            self._changed(ClaimChange(path, "reinstated", lesson.text))
        else:
            self._store.add_evidence(path, new)
            self._changed(ClaimChange(path, "new_evidence", lesson.text))

    def _new_evidence(self, known: Sequence[Evidence], offered: Sequence[Evidence]) -> tuple[Evidence, ...]:
        """The offered evidence that is worth storing. Repeated runs of one kernel count once."""

        def identity(each: Evidence) -> tuple[object, ...]:
            run = self._runs.get(each.run)
            return run.fingerprint if run else each.run, each.timing, each.timing and each.gpu, each.supports

        seen, cited = set(map(identity, known)), {each.run for each in known}
        counts = Counter((each.timing, each.supports) for each in known)
        latest = {timing: [e.supports for e in offered if e.timing == timing][-_MOST_EVIDENCE:] for timing in _TIMINGS}
        new = []
        for each in offered:
            # The minority side stops growing once the majority is capped, or rare exceptions would catch up.
            outvoted = 2 * latest[each.timing].count(each.supports) < len(latest[each.timing])
            limited = (each.supports, not each.supports) if outvoted else (each.supports,)
            full = any(counts[each.timing, side] >= _MOST_EVIDENCE for side in limited)
            if not full and each.run not in cited and identity(each) not in seen:
                seen.add(identity(each))
                counts[each.timing, each.supports] += 1
                new.append(each)
        return tuple(new)

    def _compare_with_runs(self) -> None:
        """Each run that tried a lesson's technique, under the lesson's conditions, counts for or against it."""
        # A supporting run widens what counts as a similar kernel, so this goes on until nothing is new.
        while changed := [(path, each) for path, each in self._lessons.items() if self._compared.get(path) != each]:
            for path, lesson in changed:
                self._compared[path] = lesson
                if (claim := self._claim(lesson)) and lesson.status in ("active", "contradicted"):
                    tried = [found for run in self._runs.values() if (found := claim.evidence_in(run))]
                    self._add_evidence(path, [each for each in tried if self._holds_for(lesson, self._runs[each.run])])

    def _claim(self, lesson: Lesson) -> SpeedClaim | None:
        """None unless its technique is known, from its own words or from the runs that support it."""
        runs = [self._runs[each.run] for each in lesson.evidence if each.supports and each.run in self._runs]
        claim = (stated := SpeedClaim.of(lesson)) and stated.as_shown_by(runs)
        return claim if claim and claim.techniques else None

    def _holds_for(self, lesson: Lesson, run: RunRecord) -> bool:
        supporting = [each for each in lesson.evidence if each.supports and each.run]
        sources = [self._digests[each.run] for each in supporting if each.run in self._digests]
        if supporting and not sources and lesson.conditions.kernels == "similar" and not lesson.conditions.tags:
            return False  # its supporting runs are not loaded, and no tag describes their kernels
        digest = self._digests[run.run_id]
        gpus = {normal_gpu(each.gpu) for each in supporting if each.gpu} | {each.gpu for each in sources}
        if lesson.kind == "speed" and gpus and not lesson.conditions.gpus and digest.gpu not in gpus:
            return False
        question = Question(digest.gpu, digest.triton, tuple(digest.tags), run.characteristics)
        return claim_match(lesson.conditions, sources, question) is not None

    def _is_explained(self, new: Lesson) -> bool:
        """Whether lessons that make the same claim already hold for most of its kernels."""
        claims = [(each, self._claim(each)) for each in self._lessons.values() if same_claim(each, new)]
        same = [each for each, claim in claims if claim and claim.techniques.issuperset(new.techniques)]
        supporting = [each for each in new.evidence if each.supports]
        covered = [each for each in supporting if any(self._holds_for(old, self._runs[each.run]) for old in same)]
        return 2 * len(covered) >= len(supporting)

    def _merge_duplicates(self) -> None:
        """Merges lessons that differ only in stop words, endings and punctuation. A person's wording is kept."""
        first: dict[tuple[str, ...], str] = {}
        for path, lesson in sorted(self._lessons.items(), key=lambda item: (item[1].author == STATISTICS, item[0])):
            if lesson.status == "active":
                self._merge(path, first.setdefault(tuple(content_words(lesson.text)), path))

    def _merge(self, duplicate: str, into: str) -> None:
        """Only if the lesson that stays covers every kernel that the other's conditions name."""
        old, kept = self._lessons[duplicate], self._lessons[into]
        wide, narrow = kept.conditions, old.conditions
        covers = set(wide.tags) <= set(narrow.tags) and all(
            not limit or (other and set(other) <= set(limit))
            for limit, other in ((wide.gpus, narrow.gpus), (wide.triton, narrow.triton))
        )
        both_active = old.status == kept.status == "active"
        if both_active and same_claim(old, kept) and covers and duplicate not in (into, self._survivor(into)):
            self._store.merge(duplicate, into)
            self._changed(ClaimChange(duplicate, "merged", old.text))
            if self._lessons.get(into) != kept:
                self._changed(ClaimChange(into, "new_evidence", kept.text))

    def _ask_in_batches(self, model: "ChatModel", runs: Sequence[RunRecord], most_calls: int) -> None:
        read = LocalCache(self._store.path, "reflected")
        unread = [run for run in runs if _is_informative(run) and run.run_id not in read]
        batches = [unread[at : at + _RUNS_PER_CALL] for at in range(0, len(unread), _RUNS_PER_CALL)]
        for batch in batches[:most_calls]:
            try:
                self._ask(model, batch)
            except ModelError as error:
                self._note(f"the model drew no lessons: {error}")
                return
            for run in batch:
                read.put(run.run_id)
        if left := sum(map(len, batches[most_calls:])):
            self._note(f"the model has not read {left} older runs; run this again to go on")

    def _ask(self, model: "ChatModel", runs: Sequence[RunRecord]) -> None:
        from teco.agents.reflector.task import ReflectTask
        from teco.agents.tool_loop import converse  # takes seconds to import

        active = [(path, each) for path, each in self._lessons.items() if each.status == "active"]
        related = [item for item in active if any(self._holds_for(item[1], run) for run in runs)]
        known = dict(sorted(related, key=lambda item: (-len(item[1].evidence), item[0]))[:_KNOWN_PER_CALL])
        task = ReflectTask(runs, known, model.name)
        mistake = converse(model, "reflect", task, 1, lambda step: None)
        if not task.done:
            raise ModelError(f"it gave no usable answer: {one_line(mistake)}")
        for lesson in task.lessons:
            self._add(lesson)
        for duplicate, into in task.duplicates:
            self._merge(duplicate, into)
        self.notes += task.refusals[:5]

    def _survivor(self, path: str) -> str:
        return survivor(path, {name: lesson.merged_into for name, lesson in self._lessons.items()})

    def _changed(self, change: ClaimChange) -> None:
        self._lessons = self._store.lessons()
        if change.path not in self._changes or change.change != "new_evidence":
            self._changes[change.path] = change

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _is_informative(run: RunRecord) -> bool:
    """Whether it had a fault, or a rewrite that won. Tuning, or a stored winner that wins again, does not count."""
    families = {"other", *rewriting_families(run)}
    fresh = [each for each in run.counted if each.strategy.origin != "store" and each.strategy.family in families]
    return any(mistakes_of(run)) or any(each.outcome == "won" for each in fresh)
