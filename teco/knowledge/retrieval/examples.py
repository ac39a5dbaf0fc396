"""Ranks worked examples, for a kernel or by tags. Each is read from its run's file only when it is taken."""

from collections.abc import Iterable, Iterator, Sequence

from teco.knowledge.examples import ExampleSheet
from teco.knowledge.names import gpu_trust, normal_tag, triton_trust
from teco.knowledge.retrieval.fit import KernelAsked, fit
from teco.knowledge.retrieval.ranking import Question
from teco.knowledge.retrieval.shelf import ExampleShelf, ShelvedExample
from teco.knowledge.vocabulary import OPERATION_WORDS, TAGS, USE_WORDS
from teco.records.run.strategy import TUNING_FAMILIES

_WORTH_A_PLACE = 0.33  # of the best example's fit
_BY_A_MODEL = 1.2  # it shows what the built-in strategies, which run anyway, do not


def fitting_examples(shelf: ExampleShelf, question: Question, *, for_model: bool = False) -> Iterator[ExampleSheet]:
    """The best of each family first. A model gets only those, and none of tuning, which the tuner does for it."""
    assert question.kernel is not None
    kernel = KernelAsked(question.kernel, question.findings or ())
    scored = [
        (score * _trust(question, each) * (_BY_A_MODEL if each.digest.origin == "model" else 1), each)
        for each in shelf.examples
        if not (for_model and each.digest.family in TUNING_FAMILIES) and (score := fit(kernel, each.digest, each.run))
    ]
    least = _WORTH_A_PLACE * max((score for score, _ in scored), default=0.0) * for_model
    ranked = sorted(scored, key=lambda pair: (pair[1].run.timing != "measured", -pair[0]))
    families = dict.fromkeys(each.digest.family for score, each in ranked if score >= least)
    best = [_typical([each for _, each in ranked if each.digest.family == family]) for family in families]
    return _read(shelf, [*best, *(each for _, each in ranked if not for_model and each not in best)])


def _typical(ranked: Sequence[ShelvedExample]) -> ShelvedExample:
    """The best dead end if most of the kernels that fit gained nothing, and otherwise the best example."""
    alike = [each for each in ranked if each.run.timing == ranked[0].run.timing]
    winners = {each.run.fingerprint for each in alike if each.digest.won}
    pays = 2 * len(winners) >= len({each.run.fingerprint for each in alike})
    return next(each for each in alike if each.digest.won == pays)


def tagged_examples(shelf: ExampleShelf, question: Question) -> Iterator[ExampleSheet]:
    """One for each kernel and family: by the tags that they have, then wins, measurements and larger gains first."""
    meanings = [_meanings(tag) for tag in question.tags]

    def matches(each: ShelvedExample) -> int:
        digest = each.digest
        own = {*each.run.tags, *digest.structure, *digest.symptoms, digest.family, normal_tag(digest.technique)}
        return sum(not own.isdisjoint(words) for words in meanings)

    def order(each: ShelvedExample) -> tuple[float, ...]:
        place = matches(each), each.digest.won, each.run.timing == "measured", not each.is_starter
        return *place, _trust(question, each), each.digest.gain

    def is_wanted(each: ShelvedExample) -> bool:
        """Nobody would have been tempted by a built-in rewrite that no finding called for, unless they ask for it."""
        digest = each.digest
        is_asked_for = not {digest.family, normal_tag(digest.technique)}.isdisjoint(question.tags)
        is_tempting = digest.won or digest.symptoms or digest.origin == "model"
        return is_asked_for or bool(is_tempting and (matches(each) or not meanings))

    best: dict[tuple[str, str], ShelvedExample] = {}
    for each in sorted(filter(is_wanted, shelf.examples), key=order, reverse=True):
        best.setdefault((each.run.fingerprint, each.digest.family), each)
    return _read(shelf, best.values())


def _meanings(tag: str) -> set[str]:
    """People also say rmsnorm, rope, gemm, loss and quantisation."""
    kinds = {kind for kind, words in (OPERATION_WORDS | USE_WORDS).items() if words.search(tag)}
    return {tag} if tag in TAGS or "_" in tag else {tag, *kinds}


def _trust(question: Question, example: ShelvedExample) -> float:
    """The symptom is this GPU's own, so an example from another loses less than a pattern does."""
    return (1 + gpu_trust(question.gpu, example.run.gpu) * triton_trust(question.triton, example.run.triton)) / 2


def _read(shelf: ExampleShelf, examples: Iterable[ShelvedExample]) -> Iterator[ExampleSheet]:
    return filter(None, map(shelf.read, examples))
