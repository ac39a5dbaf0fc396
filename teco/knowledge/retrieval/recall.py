"""Chooses what a new run gets from the store: only a little, since much advice crowds out the model's own ideas.

Runs are passed newest first, and keep that order among equals.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

from teco.knowledge.examples import ExampleSheet
from teco.knowledge.names import gpu_trust, triton_trust
from teco.knowledge.retrieval.configs import observe, rank_configs, sm_count
from teco.knowledge.retrieval.correction import fit_correction
from teco.knowledge.retrieval.examples import examples_for_model, shortlist_for_model
from teco.knowledge.retrieval.fit import KernelAsked
from teco.knowledge.retrieval.ranking import Question, RankedResult, advice_factor, rank
from teco.knowledge.retrieval.shelf import STARTER, ExampleShelf, Loader
from teco.knowledge.schema import RunRecord, Shape, Winner
from teco.knowledge.starter import starter_entries
from teco.knowledge.storage.index import StoreIndex
from teco.knowledge.storage.run_index import RunDigest
from teco.records.profile import Finding
from teco.records.run.strategy import TUNING_FAMILIES, Advice, Config, Provenance, TrackRecord
from teco.records.text import one_line
from teco.records.timing import Timing

MAX_ADVICE = 3
MAX_ADVICE_CHARACTERS = 700
MAX_CONFIGS = 5
MAX_WINNERS = 3
MAX_OWN_RUNS = 2000  # read for their trials; the latest count
MAX_SIMILAR_RUNS = 50
_FEWEST_MEASURED = 3  # kernels
_MIN_ADVICE_FACTOR = 0.3  # drops an item that was followed five times and never helped


def choose_advice(
    index: StoreIndex,
    question: Question,
    similar: Sequence[tuple[RunDigest, float]],
    findings: Sequence[Finding],
    shelf: ExampleShelf | None = None,
) -> tuple[Advice, ...]:
    """Examples, lessons and patterns alternate, with one pattern per family. Where nothing fits, there is none."""
    question = replace(question, findings=findings)
    useful = [each for each in rank(index, question, similar) if each.factors.advice >= _MIN_ADVICE_FACTOR]
    claims = [each for each in useful if each.kind != "pattern" and 2 * each.wins >= each.attempts]
    # Examples say more than a pattern's first text, and say where they fit.
    shown = {example.family for run, _ in similar for example in run.examples}
    patterns = {
        each.family: each
        for each in reversed(useful)
        if each.kind == "pattern" and each.wins and (each.family not in shown or _has_own_words(each))
    }
    examples = map(_example_advice, _examples(index, question, shelf, examples_for_model))
    return _in_turn(examples, map(_advice, claims), map(_advice, reversed(patterns.values())))


def choose_shortlist(index: StoreIndex, question: Question, shelf: ExampleShelf) -> list[ExampleSheet]:
    return list(_examples(index, question, shelf, shortlist_for_model))


def with_examples(advice: Sequence[Advice], examples: Sequence[ExampleSheet]) -> tuple[Advice, ...]:
    """With these in place of the examples that it has."""
    others = (each for each in advice if not each.path.removeprefix(STARTER).startswith("examples/"))
    return _in_turn(map(_example_advice, examples), others)


def _in_turn(*kinds: Iterator[Advice]) -> tuple[Advice, ...]:
    return tuple(islice(filter(None, chain.from_iterable(zip_longest(*kinds))), MAX_ADVICE))


def _has_own_words(pattern: RankedResult) -> bool:
    return pattern.text.split() != starter_entries()[str(pattern.family)].text.split()


def _advice(result: RankedResult) -> Advice:
    text = one_line(result.text, MAX_ADVICE_CHARACTERS)
    return Advice(result.path, f"{text} [{'; '.join(result.why)}]", result.family)


def _examples(
    index: StoreIndex,
    question: Question,
    shelf: ExampleShelf | None,
    ranked: Callable[[ExampleShelf, Question, KernelAsked], Iterator[ExampleSheet]],
) -> Iterator[ExampleSheet]:
    if not (shelf and question.kernel):
        return
    for sheet in ranked(shelf, question, KernelAsked(question.kernel, question.findings or ())):
        if advice_factor(sheet.path, index.runs, sheet.timing)[0] >= _MIN_ADVICE_FACTOR:
            yield sheet


def _example_advice(sheet: ExampleSheet) -> Advice:
    return Advice(sheet.path, sheet.summary(), sheet.family if sheet.won else None, sheet.diff * sheet.won)


def track_records(shelf: ExampleShelf) -> tuple[TrackRecord, ...]:
    """Each kernel counts once. Estimates count until a strategy has been measured on a few."""
    wins: dict[tuple[str, bool], dict[Timing, dict[str, bool]]] = defaultdict(lambda: defaultdict(dict))
    for each in shelf.examples:
        if each.digest.origin == "built_in" and each.digest.family not in TUNING_FAMILIES:
            kernels = wins[each.digest.technique, bool(each.digest.symptoms)][each.run.timing]
            kernels[each.run.fingerprint] = kernels.get(each.run.fingerprint, False) or each.digest.won
    records = []
    for (name, diagnosed), by_timing in sorted(wins.items()):
        is_measured = len(by_timing["measured"]) >= min(_FEWEST_MEASURED, max(1, len(by_timing["estimated"])))
        timing: Timing = "measured" if is_measured else "estimated"
        records.append(TrackRecord(name, diagnosed, sum(by_timing[timing].values()), len(by_timing[timing]), timing))
    return tuple(records)


def choose_correction(index: StoreIndex, question: Question, load: Loader) -> tuple[float, ...]:
    """From the latest run of each kernel on GPUs of this architecture, and from measured ones alone if they suffice.

    The starter store has no part in it: on measured times, its estimates correct the prior for the worse.
    """
    for timing in ("measured", "estimated"):
        latest: dict[str, RunDigest] = {}
        for run in islice(index.runs.latest(timing), 4 * MAX_SIMILAR_RUNS):
            if run.timing == timing and run.attempts and question.admits(run.gpu):
                latest.setdefault(run.fingerprint, run)
        own = [each for run in islice(latest.values(), MAX_SIMILAR_RUNS) if (each := load(run))]
        if correction := fit_correction(own):
            return correction
    return ()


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
    target: str = "",
) -> tuple[Config, ...]:
    """This kernel's own trials come before those of similar kernels, and measured before estimated."""

    def ranked(runs: Sequence[RunDigest], limit: int, lends: Callable[[RunRecord], bool]) -> Iterator[Config]:
        for timing in ("measured", "estimated"):
            chosen = [run for run in runs if run.timing == timing][:limit]
            records = [(record, _trust(question, run)) for run in chosen if (record := load(run)) and lends(record)]
            yield from rank_configs(observe(records), shapes, sm_count(question.gpu), MAX_CONFIGS)

    def shares_its_knobs(run: RunRecord) -> bool:
        """An earlier version of this kernel does. Other kernels teach the prior, unless they were stored too early."""
        return run.target == target or not any(attempt.start for attempt in run.attempts)

    trusted = sorted(own, key=lambda run: -_trust(question, run))
    closest = [run for run, _ in sorted(others, key=lambda pair: -pair[1] * _trust(question, pair[0]))]
    distinct: list[Config] = []
    for config in chain(ranked(trusted, MAX_OWN_RUNS, bool), ranked(closest, MAX_SIMILAR_RUNS, shares_its_knobs)):
        if config not in distinct:
            distinct.append(config)
        if len(distinct) == MAX_CONFIGS:
            break  # which saves reading more runs
    return tuple(distinct)


def _trust(question: Question, run: RunDigest) -> float:
    return gpu_trust(question.gpu, run.gpu) * triton_trust(question.triton, run.triton)
