"""Ranks worked examples, for a kernel or by tags. Each is read from its run's file only when it is taken."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from teco.knowledge.examples import ExampleSheet
from teco.knowledge.names import gpu_trust, normal_tag, triton_trust
from teco.knowledge.retrieval.fit import KernelAsked, closeness, fit
from teco.knowledge.retrieval.ranking import Question
from teco.knowledge.retrieval.shelf import ExampleShelf, ShelvedExample
from teco.knowledge.structure import TRAITS
from teco.knowledge.vocabulary import OPERATION_WORDS, TAGS, USE_WORDS
from teco.records.run.strategy import FAMILIES, TUNING_FAMILIES

_WORTH_A_PLACE = 0.33  # of the best example's fit
_SHORTLIST, _OF_ONE_FAMILY = 40, 6
_BY_A_MODEL = 1.2  # it shows what the built-in strategies, which run anyway, do not


def examples_for_model(shelf: ExampleShelf, question: Question, kernel: KernelAsked) -> Iterator[ExampleSheet]:
    """One of each family that fits well, and none of tuning, which the tuner does for it."""
    rewrites = (each for each in shelf.examples if each.digest.family not in TUNING_FAMILIES)
    scored = _fitting(rewrites, question, kernel)
    least = _WORTH_A_PLACE * max((score for score, _ in scored), default=0.0)
    families = dict.fromkeys(each.digest.family for score, each in scored if score >= least)
    return _read(shelf, (_typical([each for _, each in scored if each.digest.family == name]) for name in families))


def shortlist_for_model(shelf: ExampleShelf, question: Question, kernel: KernelAsked) -> Iterator[ExampleSheet]:
    """For it to choose from: those that fit, and then the closest others. One for each kernel and family."""

    def order(each: ShelvedExample) -> tuple[float, ...]:
        worth = _trust(question, each) * (_BY_A_MODEL if each.digest.origin == "model" else 1)
        fits, near = fit(kernel, each.digest, each.run), closeness(kernel, each.digest, each.run)
        return bool(fits), each.run.timing == "measured", each.digest.won, worth * (fits or near)

    telling = (each for each in shelf.examples if each.digest.won or each.digest.symptoms)
    rewrites = [each for each in telling if each.digest.family not in TUNING_FAMILIES]
    by_family: dict[str, dict[str, ShelvedExample]] = {}
    for each in sorted(rewrites, key=order, reverse=True):
        if len(kept := by_family.setdefault(each.digest.family, {})) < _OF_ONE_FAMILY:
            kept.setdefault(each.run.fingerprint, each)
    turns = zip_longest(*(kept.values() for kept in by_family.values()))  # so that every family has a place
    return _read(shelf, islice(filter(None, chain.from_iterable(turns)), _SHORTLIST))


def examples_like(shelf: ExampleShelf, question: Question, kernel: KernelAsked) -> Iterator[ExampleSheet]:
    """For a person: the best of each family, and then the next best. The question's tags narrow them."""
    scored = _fitting((each for each in shelf.examples if _is_wanted(each, question.tags)), question, kernel)
    best: dict[str, ShelvedExample] = {}
    second: dict[str, ShelvedExample] = {}
    for _, each in scored:
        (second if each.digest.family in best else best).setdefault(each.digest.family, each)
    return _read(shelf, [*best.values(), *second.values()])


def _fitting(
    examples: Iterable[ShelvedExample], question: Question, kernel: KernelAsked
) -> list[tuple[float, ShelvedExample]]:
    scored = [
        (score * _trust(question, each) * (_BY_A_MODEL if each.digest.origin == "model" else 1), each)
        for each in examples
        if (score := fit(kernel, each.digest, each.run))
    ]
    return sorted(scored, key=lambda pair: (pair[1].run.timing != "measured", -pair[0]))


def _typical(ranked: Sequence[ShelvedExample]) -> ShelvedExample:
    """The best dead end if most of the kernels that fit gained nothing, and otherwise the best example."""
    alike = [each for each in ranked if each.run.timing == ranked[0].run.timing]
    winners = {each.run.fingerprint for each in alike if each.digest.won}
    pays = 2 * len(winners) >= len({each.run.fingerprint for each in alike})
    return next(each for each in alike if each.digest.won == pays)


def tagged_examples(shelf: ExampleShelf, question: Question) -> Iterator[ExampleSheet]:
    """One for each kernel and family: by the tags that they have, then wins, measurements and larger gains first."""

    def order(each: ShelvedExample) -> tuple[float, ...]:
        place = _matches(each, question.tags), each.digest.won, each.run.timing == "measured", not each.is_starter
        return *place, _trust(question, each), each.digest.gain

    best: dict[tuple[str, str], ShelvedExample] = {}
    for each in sorted((each for each in shelf.examples if _is_wanted(each, question.tags)), key=order, reverse=True):
        best.setdefault((each.run.fingerprint, each.digest.family), each)
    return _read(shelf, best.values())


def _is_wanted(example: ShelvedExample, tags: Sequence[str]) -> bool:
    """Nobody would have been tempted by a built-in rewrite that no finding called for, unless they ask for it."""
    digest = example.digest
    is_tempting = digest.won or digest.symptoms or digest.origin == "model"
    is_asked_for = not {digest.family, normal_tag(digest.technique)}.isdisjoint(tags)
    return is_asked_for or bool(is_tempting and (_matches(example, tags) or not tags))


def _matches(example: ShelvedExample, tags: Sequence[str]) -> int:
    digest = example.digest
    own = {*example.run.tags, *digest.structure, *digest.symptoms, digest.family, normal_tag(digest.technique)}
    return sum(tag in own or not own.isdisjoint(meanings_of(tag)) for tag in tags)


@functools.cache
def meanings_of(tag: str) -> frozenset[str]:
    """Of a name that is no tag itself. People also say layer_norm, rope, gemm and quantisation."""
    kinds = (kind for kind, words in (OPERATION_WORDS | USE_WORDS).items() if words.search(tag))
    return frozenset(() if tag in {*TAGS, *FAMILIES, *TRAITS} else kinds)


def _trust(question: Question, example: ShelvedExample) -> float:
    """The symptom is this GPU's own, so an example from another loses less than a pattern does."""
    return (1 + gpu_trust(question.gpu, example.run.gpu) * triton_trust(question.triton, example.run.triton)) / 2


def _read(shelf: ExampleShelf, examples: Iterable[ShelvedExample]) -> Iterator[ExampleSheet]:
    return filter(None, map(shelf.read, examples))
