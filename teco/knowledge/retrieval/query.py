"""Answers `teco query`: worked examples and ranked results for a GPU and some tags or a kernel, with notes."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from teco.hardware.gpus import GPUS, Gpu, find_gpu
from teco.knowledge.claims import Hypothesis, Lesson
from teco.knowledge.examples import ExampleSheet, conditions_in_words
from teco.knowledge.names import gpu_name, normal_tag, release
from teco.knowledge.retrieval.examples import examples_like, meanings_of, tagged_examples
from teco.knowledge.retrieval.fit import KernelAsked
from teco.knowledge.retrieval.ranking import Question, RankedResult, rank, similar_runs
from teco.knowledge.retrieval.shelf import ExampleShelf
from teco.knowledge.starter import starter_entries
from teco.knowledge.storage.index import INDEX_NAME, SkippedFile, StoreIndex
from teco.knowledge.storage.run_index import EVERY_RUN
from teco.knowledge.structure import TRAITS
from teco.knowledge.vocabulary import OPERATION_WORDS, TAGS
from teco.records.run.strategy import FAMILIES
from teco.records.text import one_line

_SLOW_WITHOUT_INDEX = 200  # runs


@dataclass(frozen=True)
class StarterIdea:
    """Starter knowledge that no run has tested on this GPU. It has no file in the store yet."""

    family: str
    text: str


@dataclass(frozen=True)
class Answer:
    """The result of `teco query`."""

    gpu: str
    triton: str  # the release that evidence is compared with; empty if not given and the store has no runs
    tags: tuple[str, ...]
    results: tuple[RankedResult, ...]  # best first
    starter: tuple[StarterIdea, ...]
    notes: tuple[str, ...]
    problems: tuple[SkippedFile, ...]
    examples: tuple[ExampleSheet, ...] = ()  # best first
    kernel_has: tuple[str, ...] = ()  # for a question about a kernel: its findings and traits, in words


def answer(
    index: StoreIndex,
    gpu: Gpu | str,
    tags: Sequence[str],
    triton: str | None,
    all_gpus: bool,
    limit: int,
    shelf: ExampleShelf | None = None,
    like: KernelAsked | None = None,
) -> Answer:
    runs, patterns = index.runs, index.patterns().values()
    name = gpu_name(gpu)
    latest = next((run for run in runs.latest(name) if run.gpu == name), None)
    stored = latest or any(pattern.gpu == name for pattern in patterns)
    if isinstance(gpu, str) and name not in GPUS and not stored:
        find_gpu(gpu)  # raises, with the near matches
    latest = latest or next(runs.latest(), None)
    wanted = tuple(dict.fromkeys(filter(None, map(normal_tag, tags))))
    question = Question(name, release(triton or (latest.triton if latest else "")), wanted, all_gpus=all_gpus)
    found = tagged_examples(shelf, question) if shelf else ()
    if like:
        found = examples_like(shelf, question, like) if shelf else ()
        tags = (*like.characteristics.tags, *wanted)
        question = replace(question, tags=tags, kernel=like.characteristics, findings=like.findings)
    results = rank(index, question, similar_runs(runs, question) if like else ())
    results = [each for each in results if not like or each.kind != "pattern" or each.attempts]
    examples = tuple(islice(found, limit))

    # Examples understand other names for a tag, and patterns do not.
    techniques = {normal_tag(each.technique) for each in examples}
    unexplained = [tag for tag in wanted if tag not in techniques and (results or not meanings_of(tag))]
    notes = _tag_notes(index, unexplained, shelf)
    if not index.stamps:
        notes.append("The store is empty, but for the starter store's examples. `teco optimize` fills it.")
    if len(runs) > _SLOW_WITHOUT_INDEX and not (index.root / INDEX_NAME).exists():
        notes.append("The store has no index yet. `teco rebuild-index` makes queries quick.")
    if hidden := sorted({pattern.gpu for pattern in patterns if not question.admits(pattern.gpu)}):
        notes.append(f"Patterns of {', '.join(hidden)} are left out; --all-gpus shows them, discounted.")
    if len(results) > limit:
        notes.append(f"{len(results) - limit} more results are not shown; see --limit.")
    covered = {pattern.family for pattern in patterns if pattern.gpu == name}
    fits = {family: question.share(entry.tags) for family, entry in starter_entries().items() if entry.tags}
    families = sorted((each for each in fits if fits[each] and each not in covered), key=lambda each: -fits[each])
    ideas = [StarterIdea(family, one_line(starter_entries()[family].text, 1000)) for family in families[:limit]]
    has = conditions_in_words(like.findings, like.characteristics.structure) if like else ()
    ranked, untested = tuple(results[:limit]), () if like else tuple(ideas)
    return Answer(name, question.triton, wanted, ranked, untested, tuple(notes), index.problems(), examples, has)


def _tag_notes(index: StoreIndex, wanted: Sequence[str], shelf: ExampleShelf | None) -> list[str]:
    if TAGS.issuperset(wanted):
        return []
    claims: list[Lesson | Hypothesis] = [*index.lessons().values(), *index.hypotheses().values()]
    known = {
        *TAGS,
        *(tag for example in (shelf.examples if shelf else ()) for tag in example.run.tags),
        *(tag for totals in index.runs.totals.values() for tag in totals.attempts if tag != EVERY_RUN),
        *(tag for pattern in index.patterns().values() for tag in pattern.tags),
        *(normal_tag(tag) for claim in claims for tag in claim.conditions.tags),
    }
    notes = []
    for tag in (tag for tag in wanted if tag not in {*known, *FAMILIES, *TRAITS}):
        near = [kind for kind, words in OPERATION_WORDS.items() if words.search(tag)]
        near = near or difflib.get_close_matches(tag[:80], sorted(known), n=3)
        hint = f"Did you mean {' or '.join(near)}?" if near else f"Known tags: {', '.join(sorted(known))}."
        notes.append(f"Unknown tag '{one_line(tag, 80)}'. {hint}")
    return notes
