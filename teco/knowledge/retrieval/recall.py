"""Chooses what a new run gets from the store: only a little, since much advice crowds out the model's own ideas.

Runs are passed newest first, and keep that order among equals.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

from teco.knowledge.names import gpu_trust, triton_trust
from teco.knowledge.retrieval.configs import observe, rank_configs, sm_count
from teco.knowledge.retrieval.ranking import Question, RankedResult, advice_factor, rank
from teco.knowledge.schema import RunRecord, Shape, Winner
from teco.knowledge.starter import starter_entries
from teco.knowledge.storage.index import StoreIndex
from teco.knowledge.storage.patterns import pattern_path
from teco.knowledge.storage.run_index import RunDigest
from teco.records.profile import Finding
from teco.records.run.strategy import Advice, Config, Provenance
from teco.records.text import one_line

MAX_ADVICE = 3
MAX_ADVICE_CHARACTERS = 700
MAX_CONFIGS = 5
MAX_WINNERS = 3
MAX_OWN_RUNS = 2000  # read for their trials; the latest count
MAX_SIMILAR_RUNS = 50
_MIN_ADVICE_FACTOR = 0.3  # drops an item that was followed five times and never helped

Loader = Callable[[RunDigest], RunRecord | None]


def choose_advice(
    index: StoreIndex, question: Question, similar: Sequence[tuple[RunDigest, float]], findings: Sequence[Finding]
) -> tuple[Advice, ...]:
    """Lessons and patterns alternate, with one pattern per family. Untested ideas fill what room is left."""
    results = rank(index, question, similar)
    useful = [each for each in results if each.factors.advice >= _MIN_ADVICE_FACTOR]
    claims = [each for each in useful if each.kind != "pattern" and 2 * each.wins >= each.attempts]
    patterns = [each for each in useful if each.kind == "pattern" and each.wins]
    ranked = [each for pair in zip_longest(claims, patterns) for each in pair if each]
    chosen: dict[str, Advice] = {}
    for advice in chain(map(_advice, ranked), _untested(index, question, results, findings)):
        is_pattern = advice.path.startswith("patterns/")
        chosen.setdefault(str(advice.family) if is_pattern else advice.path, advice)
        if len(chosen) == MAX_ADVICE:
            break
    return tuple(chosen.values())


def _advice(result: RankedResult) -> Advice:
    text = one_line(result.text, MAX_ADVICE_CHARACTERS)
    return Advice(result.path, f"{text} [{'; '.join(result.why)}]", result.family)


def _untested(
    index: StoreIndex, question: Question, results: Sequence[RankedResult], findings: Sequence[Finding]
) -> Iterator[Advice]:
    """Families that suit the kernel and that no similar one has tried. The path may not exist until then."""
    tried = {each.family for each in results if each.kind == "pattern" and each.attempts}
    files = {each.family: (path, each) for path, each in index.patterns().items() if each.gpu == question.gpu}
    ideas = []
    for family, entry in starter_entries().items():
        path, pattern = files.get(family, (pattern_path(family, question.gpu), None))
        tags = {*entry.tags, *(pattern.tags if pattern else ())}
        fit = len(tags.intersection(question.tags)) / (len(tags) + 1)
        fit += sum(1 + finding.severity for finding in findings if family in finding.families)
        factor, _ = advice_factor(path, index.runs, "untested")
        if fit and factor >= _MIN_ADVICE_FACTOR and family not in tried and path not in index.damaged:
            text = one_line(pattern.text if pattern else entry.text, MAX_ADVICE_CHARACTERS)
            ideas.append((-fit * factor, family, Advice(path, f"{text} [untested on similar kernels]", family)))
    return (advice for _, _, advice in sorted(ideas))


def choose_winners(own: Sequence[RunDigest], question: Question, load: Loader) -> tuple[Winner, ...]:
    """From this kernel's runs: measured ones first, then by closeness of hardware, then the latest."""
    runs = [run for run in own if run.winners]
    runs.sort(key=lambda run: (run.timing != "measured", -_trust(question, run)))
    winners: dict[str, Winner] = {}
    for run in filter(None, map(load, runs[: 2 * MAX_WINNERS])):
        for winner in run.winners:
            # The indices of that run's cases and the advice that it followed mean nothing to a new run.
            strategy = replace(
                winner.strategy, origin="store", expects=(), advice=(), provenance=_provenance(run, winner)
            )
            key = f"{sorted(winner.config.items())}{winner.source}"
            winners.setdefault(key, replace(winner, strategy=strategy, cases=()))
        if len(winners) >= MAX_WINNERS:
            break
    return tuple(winners.values())


def _provenance(run: RunRecord, winner: Winner) -> Provenance:
    origin = winner.strategy.origin
    model = (run.model or "") if origin == "model" else ""
    return winner.provenance or Provenance(run.run_id, run.time, "unknown" if origin == "store" else origin, model)


def choose_configs(
    own: Sequence[RunDigest],
    others: Sequence[tuple[RunDigest, float]],
    question: Question,
    shapes: Sequence[Shape],
    load: Loader,
) -> tuple[Config, ...]:
    """This kernel's own trials come before those of similar kernels, and measured before estimated."""

    def ranked(runs: Sequence[RunDigest], limit: int) -> Iterator[Config]:
        for timing in ("measured", "estimated"):
            chosen = [run for run in runs if run.timing == timing][:limit]
            records = [(record, _trust(question, run)) for run in chosen if (record := load(run))]
            yield from rank_configs(observe(records), shapes, sm_count(question.gpu), MAX_CONFIGS)

    trusted = sorted(own, key=lambda run: -_trust(question, run))
    closest = [run for run, _ in sorted(others, key=lambda pair: -pair[1] * _trust(question, pair[0]))]
    distinct: list[Config] = []
    for config in chain(ranked(trusted, MAX_OWN_RUNS), ranked(closest, MAX_SIMILAR_RUNS)):
        if config not in distinct:
            distinct.append(config)
        if len(distinct) == MAX_CONFIGS:
            break  # which saves reading more runs
    return tuple(distinct)


def _trust(question: Question, run: RunDigest) -> float:
    return gpu_trust(question.gpu, run.gpu) * triton_trust(question.triton, run.triton)
