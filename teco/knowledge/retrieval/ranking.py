"""Ranks patterns, lessons and hypotheses: filters by hardware, scores, then sorts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from teco.knowledge.claims import Conditions, Evidence, Hypothesis, Lesson
from teco.knowledge.names import OTHER_CAPABILITY, gpu_trust, normal_gpu, normal_tag, release, triton_trust
from teco.knowledge.retrieval.fit import KernelAsked, fit
from teco.knowledge.schema import KernelCharacteristics, Weights
from teco.knowledge.storage.index import StoreIndex
from teco.knowledge.storage.run_index import EVERY_RUN, GAIN_UNIT, RunDigest, RunIndex, log_gain
from teco.records.profile import Finding

Basis = Literal["measured", "estimated", "observed", "untested"]  # observed: a fault, which needs no timing

_UNRELATED = 0.05  # the weight of a run that has none of the query's tags
SIMILAR = 0.5  # from this similarity up, one kernel's results are recalled for the other
_SHARES = {"operation": 0.55, "bottleneck": 0.2, "access": 0.15, "dtype": 0.1}


@dataclass(frozen=True)
class Question:
    """A query to the store: by tags, as in `teco query`, or by a kernel's characteristics, as in a run."""

    gpu: str
    triton: str = ""
    tags: tuple[str, ...] = ()
    kernel: KernelCharacteristics | None = None
    all_gpus: bool = False
    findings: Sequence[Finding] | None = None  # the kernel's diagnosis, where it is known

    def admits(self, gpu: str) -> bool:
        return self.all_gpus or gpu_trust(self.gpu, gpu) > OTHER_CAPABILITY

    def match(self, run: RunDigest, family: str | None = None) -> float:
        """With a `family`, a run whose examples show it winning matches only if one of those fits."""
        examples = [each for each in run.examples if each.won and each.family == family] if family else []
        if self.kernel and self.findings is not None and examples:
            best = max(fit(KernelAsked(self.kernel, self.findings), each, run) for each in examples)
            return best and min(1.0, SIMILAR + best)
        if self.kernel:
            alike = similarity(self.kernel, run.characteristics)
            return alike if alike >= SIMILAR else 0.0
        return self.share(run.tags)

    def share(self, tags: Iterable[str]) -> float:
        return len(set(self.tags).intersection(tags)) / len(self.tags) if self.tags else 1.0


@dataclass(frozen=True)
class ScoreFactors:
    """The parts of a score, each from 0 to 1."""

    match: float  # of the tags, or of the kernel
    success: float  # the share of wins or of supporting evidence, drawn toward a prior while there is little
    gain: float  # the share of the time that a win saves
    trust: float  # below 1 for evidence from another GPU or Triton release
    advice: float  # below 1 once runs have followed it without gain

    @property
    def composite(self) -> float:
        return (0.4 * self.match + 0.35 * self.success + 0.25 * self.gain) * self.trust * self.advice


@dataclass(frozen=True)
class RankedResult:
    """A pattern, lesson or hypothesis, with its score and the reasons for it."""

    path: str  # relative to the store
    score: float  # 0.5 and up with measured evidence, below 0.5 without
    kind: Literal["pattern", "lesson", "hypothesis"]
    family: str | None
    basis: Basis
    attempts: int  # or pieces of evidence; of this basis only
    wins: int
    factors: ScoreFactors
    why: tuple[str, ...]
    text: str


@dataclass
class _Tally:
    """The attempts of one family on one GPU, of one kind of timing."""

    attempts: int = 0
    wins: int = 0
    weight: float = 0.0
    trusted_weight: float = 0.0
    won_weight: float = 0.0
    log_gain: float = 0.0
    match: float = 0.0
    releases: set[str] = field(default_factory=set)

    def weigh(self, weight: float, trust: float, attempts: int, wins: int, gain: int) -> None:
        self.weight += weight * attempts
        self.trusted_weight += weight * trust * attempts
        self.won_weight += weight * trust * wins
        self.log_gain += weight * trust * gain / GAIN_UNIT


Tallies = dict[tuple[str, str, str], _Tally]  # by family, GPU and timing


def similar_runs(runs: RunIndex, question: Question) -> list[tuple[RunDigest, float]]:
    """The runs of kernels like the question's, newest first, each with its match."""
    operations = question.kernel.operation if question.kernel else {}
    return [(run, match) for run in runs.latest(*operations) if (match := question.match(run))]


def rank(index: StoreIndex, question: Question, similar: Sequence[tuple[RunDigest, float]] = ()) -> list[RankedResult]:
    """A question about a kernel is answered from its `similar_runs` alone."""
    claims: dict[str, Lesson | Hypothesis] = {
        **{path: lesson for path, lesson in index.lessons().items() if lesson.status == "active"},
        **{path: each for path, each in index.hypotheses("supported").items() if not each.merged_into},
    }
    tallies = _tally_similar(similar, question) if question.kernel else _tally_tags(index.runs, question)
    results = [
        *_score_patterns(index, tallies, question),
        *filter(None, (_score_claim(path, claim, index.runs, question) for path, claim in claims.items())),
    ]
    return sorted(results, key=lambda result: (-result.score, result.path))


def advice_factor(path: str, runs: RunIndex, basis: Basis) -> tuple[float, list[str]]:
    """The penalty for advice that did not help, and its explanation. Estimates count only if nothing was measured."""
    for timing in ("measured",) if basis == "measured" else ("measured", "estimated"):
        helped, unhelpful = (runs.advice_count(path, timing, each) for each in ("helped", "did_not_help"))
        if helped or unhelpful:
            explanation = f"helped in {helped} of {helped + unhelpful} {timing} runs that followed it"
            return (helped + 2) / (helped + unhelpful + 2), [explanation]
    return 1.0, []


def _score(factors: ScoreFactors, basis: Basis) -> float:
    return round(0.5 * (basis == "measured") + 0.499 * factors.composite, 4)


def _tally_tags(runs: RunIndex, question: Question) -> Tallies:
    """A run weighs as much as its share of the tags, and a little with none."""
    weights = {tag: (1 - _UNRELATED) / len(question.tags) for tag in question.tags}
    weights[EVERY_RUN] = _UNRELATED if weights else 1.0
    tallies: Tallies = defaultdict(_Tally)
    for _, totals in sorted(runs.totals.items()):
        tally = tallies[totals.family, totals.gpu, totals.timing]
        tally.attempts += totals.attempts[EVERY_RUN]
        tally.wins += totals.wins.get(EVERY_RUN, 0)
        tally.match = max(tally.match, question.share(totals.attempts))
        tally.releases.add(totals.triton)
        for tag, weight in weights.items():
            counts = (each.get(tag, 0) for each in (totals.attempts, totals.wins, totals.gain))
            tally.weigh(weight, triton_trust(question.triton, totals.triton), *counts)
    return tallies


def _tally_similar(similar: Sequence[tuple[RunDigest, float]], question: Question) -> Tallies:
    tallies: Tallies = defaultdict(_Tally)
    for run, match in similar:
        for family, outcome, speedup in run.attempts:
            tally, won = tallies[family, run.gpu, run.timing], outcome == "won"
            tally.attempts += 1
            tally.wins += won
            tally.match = max(tally.match, match)
            tally.releases.add(run.triton)
            tally.weigh(match**2, triton_trust(question.triton, run.triton), 1, won, won * log_gain(speedup))
    return tallies


def _score_patterns(index: StoreIndex, tallies: Tallies, question: Question) -> Iterator[RankedResult]:
    for path, pattern in index.patterns().items():
        if not question.admits(pattern.gpu):
            continue
        measured, estimated = (tallies.get((pattern.family, pattern.gpu, each)) for each in ("measured", "estimated"))
        basis: Basis = "measured" if measured else "estimated" if estimated else "untested"
        tally = measured or estimated or _Tally()
        gain = math.exp(tally.log_gain / tally.won_weight) if tally.wins else 1.0
        advice, advised = advice_factor(path, index.runs, basis)
        factors = ScoreFactors(
            match=max(tally.match, question.share(pattern.tags)),
            success=(tally.won_weight + 0.25) / (tally.trusted_weight + 1),
            gain=1 - 1 / gain,
            trust=gpu_trust(question.gpu, pattern.gpu) * (tally.trusted_weight / tally.weight if tally.weight else 1),
            advice=advice,
        )
        won = f"won {tally.wins} of {tally.attempts} {basis} attempts" if tally.attempts else "untested"
        why = [
            won + (" on similar kernels" if question.kernel else ""),
            *[f"a win is typically {gain:.2f}x ({basis})"] * bool(tally.wins),
            *_origin_notes(question, {pattern.gpu}, tally.releases),
            *advised,
        ]
        if measured and estimated:
            why.append(f"{estimated.attempts} estimated attempts are not counted")
        yield RankedResult(
            path, _score(factors, basis), "pattern", pattern.family, basis,
            tally.attempts, tally.wins, factors, tuple(why), pattern.text,
        )  # fmt: skip


def _score_claim(path: str, claim: Lesson | Hypothesis, runs: RunIndex, question: Question) -> RankedResult | None:
    basis, evidence = _strongest_evidence(claim.evidence)
    supporting = {each.run: runs.get(each.run) for each in claim.evidence if each.supports and each.run}
    sources = list(filter(None, supporting.values()))
    is_technique = isinstance(claim, Lesson) and claim.kind == "speed"
    match = claim_match(claim.conditions, sources, question, claim.family if is_technique else None)
    origins = {_gpu_and_release(each, supporting.get(each.run)) for each in evidence if each.supports}
    gpus, releases = {gpu for gpu, _ in origins if gpu}, {triton for _, triton in origins if triton}
    about_speed = isinstance(claim, Hypothesis) or claim.kind == "speed"  # a wrong kernel is wrong anywhere
    only_other_gpus = about_speed and gpus and not claim.conditions.gpus and not any(map(question.admits, gpus))
    if match is None or only_other_gpus:
        return None
    wins = sum(each.supports for each in evidence)
    gains = [math.log(max(each.speedup, 1)) for each in evidence if each.supports and each.speedup]
    trusts = [
        (gpu_trust(question.gpu, gpu) if gpu and about_speed else 1) * triton_trust(question.triton, triton)
        for gpu, triton in origins
    ]
    advice, advised = advice_factor(path, runs, basis)
    factors = ScoreFactors(
        match=match,
        success=(wins + 0.25) / (len(evidence) + 1),
        gain=1 - math.exp(-sum(gains) / len(gains)) if gains else 0.0,
        trust=max(trusts, default=1.0),
        advice=advice,
    )
    support = f"supported by {wins} of {len(evidence)} {basis} findings" if evidence else "untested"
    why = (support, *_origin_notes(question, gpus, releases), *advised)
    kind: Literal["lesson", "hypothesis"] = "lesson" if isinstance(claim, Lesson) else "hypothesis"
    return RankedResult(
        path, _score(factors, basis), kind, claim.family, basis, len(evidence), wins, factors, why, claim.text
    )


def _strongest_evidence(evidence: tuple[Evidence, ...]) -> tuple[Basis, list[Evidence]]:
    kinds: tuple[Basis, ...] = ("measured", "observed", "estimated")
    for basis in kinds:
        if found := [each for each in evidence if (each.timing or "observed") == basis]:
            return basis, found
    return "untested", []


def _gpu_and_release(evidence: Evidence, run: RunDigest | None) -> tuple[str, str]:
    if run:
        return run.gpu, run.triton
    return evidence.gpu and normal_gpu(evidence.gpu), release(evidence.triton)


def claim_match(
    conditions: Conditions, sources: list[RunDigest], question: Question, family: str | None = None
) -> float | None:
    """How well a claim fits the question, from 0 to 1, or None if its conditions rule it out."""
    tags = {normal_tag(tag) for tag in conditions.tags}
    if conditions.gpus and not question.all_gpus and question.gpu not in map(normal_gpu, conditions.gpus):
        return None
    if conditions.triton and question.triton and release(question.triton) not in map(release, conditions.triton):
        return None
    if question.kernel is None:
        return max([question.share(tags), *map(question.match, sources)])
    if not tags <= {*question.tags, *question.kernel.structure}:
        return None
    if conditions.kernels == "similar" and sources:
        return max(question.match(run, family) for run in sources) or None
    return 1.0 if tags else SIMILAR


def _origin_notes(question: Question, gpus: set[str], releases: set[str]) -> Iterator[str]:
    if gpus and question.gpu not in gpus:
        yield f"from another GPU ({', '.join(sorted(gpus))})"
    if others := sorted(each for each in releases if triton_trust(question.triton, each) < 1):
        partly = "partly " if len(others) < len(releases) else ""
        yield f"{partly}from another Triton ({', '.join(others)})"


def similarity(one: KernelCharacteristics, other: KernelCharacteristics) -> float:
    """0 to 1. An aspect that is unknown for both kernels is left out.

    Kernels with no operation in common stay below SIMILAR, however alike they are in all else.
    """
    total = known = 0.0
    for aspect, share in _SHARES.items():
        first, second = getattr(one, aspect), getattr(other, aspect)
        if first or second:
            total += share * _cosine(first, second)
            known += share
    return total / known if known else 0.0


def _cosine(first: Weights, second: Weights) -> float:
    shared = sum(weight * second[name] for name, weight in first.items() if name in second)
    return shared / (math.hypot(*first.values()) * math.hypot(*second.values())) if shared > 0 else 0.0
