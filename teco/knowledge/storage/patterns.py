"""Patterns: how one strategy family has fared on one GPU. Their front matter is computed from the runs."""

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from teco.knowledge.names import known_family, normal_gpu
from teco.knowledge.schema import FORMAT_VERSION, RunRecord
from teco.knowledge.storage.run_index import EVERY_RUN, RunDigest, RunIndex, Totals
from teco.records.run.strategy import FAMILIES

LINKED_RUNS = 20
WINNING_KERNELS = 4
CONFIGS_PER_KERNEL = 3
_TIMINGS = ("measured", "estimated")
_USES = ("helped", "did_not_help", "unused")


class PatternDigest(NamedTuple):
    """What the index keeps of a pattern file."""

    family: str
    gpu: str
    tags: list[str]  # added by people
    text: str


def pattern_path(family: str, gpu: str) -> str:
    return f"patterns/{family}--{gpu}.md"


@functools.cache
def pattern_key(path: str) -> tuple[str, str] | None:
    """The family and GPU that a pattern's file name stands for."""
    family, _, gpu = path.casefold().removeprefix("patterns/").removesuffix(".md").partition("--")
    return (family, normal_gpu(gpu)) if family in FAMILIES and gpu else None


def front_matter(
    family: str, gpu: str, runs: RunIndex, load: Callable[[RunDigest], RunRecord | None]
) -> dict[str, Any]:
    totals = [each for each in runs.totals.values() if (each.family, each.gpu) == (family, gpu)]
    measured, estimated = (_tally([each for each in totals if each.timing == timing]) for timing in _TIMINGS)
    count = sum(each.counts["runs"] for each in totals)
    tried = (run for run in runs.latest(family) if run.gpu == gpu and _outcomes(family, run))
    linked = list(islice(tried, min(count, LINKED_RUNS)))
    winning = _winning_runs(family, gpu, runs, {"measured": measured["wins"], "estimated": estimated["wins"]})
    return {
        "status": _status(measured, estimated),
        "measured": measured,
        "estimated": estimated,
        "as_advice": {
            timing: {outcome: runs.advice_count(pattern_path(family, gpu), timing, outcome) for outcome in _USES}
            for timing in _TIMINGS
        },
        "winning_configs": [row for run in filter(None, map(load, winning)) for row in _winning_configs(family, run)],
        "run_count": count,
        "latest_runs": [{"path": run.path, "timing": run.timing} for run in reversed(linked)],
        # Lines that never change come last. They keep git from joining a merge of the above to the body.
        "family": family,
        "idea": FAMILIES[family],
        "gpu": gpu,
        "format_version": FORMAT_VERSION,
    }


def has_news(fields: dict[str, Any]) -> bool:
    """Whether any run has tried the pattern or received it as advice. Until then it gets no file."""
    return bool(fields["run_count"]) or any(any(uses.values()) for uses in fields["as_advice"].values())


def _outcomes(family: str, run: RunDigest) -> list[str]:
    return [outcome for name, outcome, _ in run.attempts if name == family]


def _tally(totals: Sequence[Totals]) -> dict[str, Any]:
    tally: dict[str, Any] = {
        "attempts": sum(each.attempts[EVERY_RUN] for each in totals),
        "wins": sum(each.wins.get(EVERY_RUN, 0) for each in totals),
        "failures": sum(each.counts.get("failed", 0) for each in totals),
    }
    if speedups := [float(speedup) for each in totals for speedup in Counter(each.speedups).elements()]:
        median = round(statistics.median(speedups), 2)
        tally["speedup"] = {"min": min(speedups), "median": median, "max": max(speedups)}
    return tally


def _status(measured: dict[str, Any], estimated: dict[str, Any]) -> str:
    if measured["attempts"]:
        return "supported" if measured["wins"] else "unsupported"
    if estimated["attempts"]:
        return "supported_by_estimates" if estimated["wins"] else "unsupported_by_estimates"
    return "untested"


def _winning_runs(family: str, gpu: str, runs: RunIndex, wins: dict[str, int]) -> list[RunDigest]:
    """The last win of each of a few kernels, measured ones first."""
    chosen: dict[tuple[str, str], RunDigest] = {}
    for timing, count in wins.items():
        won = (run for run in runs.latest([gpu, timing]) if "won" in _outcomes(family, run))
        for run in islice(won, min(count, LINKED_RUNS)):
            chosen.setdefault((run.fingerprint, timing), run)
            if len(chosen) == WINNING_KERNELS:
                return list(chosen.values())
    return list(chosen.values())


def _winning_configs(family: str, run: RunRecord) -> list[dict[str, Any]]:
    return sorted(_wins(family, run), key=lambda row: -row["speedup"])[:CONFIGS_PER_KERNEL]


def _wins(family: str, run: RunRecord) -> Iterator[dict[str, Any]]:
    for attempt in run.counted:
        if attempt.outcome != "won" or known_family(attempt.strategy.family) != family:
            continue
        for index, speedup in enumerate(attempt.gains or attempt.speedups):
            emitted = [each.config for each in run.winners if each.strategy == attempt.strategy and index in each.cases]
            timed = [(time.ms, each.config) for each in attempt.trials if each.times and (time := each.times[index])]
            if speedup and speedup > 1 and (emitted or timed):
                yield {
                    "target": run.target,
                    "sizes": dict(run.cases[index].shape.sizes),
                    "config": dict(emitted[0] if emitted else min(timed, key=lambda pair: pair[0])[1]),
                    "speedup": round(speedup, 3),
                    "timing": run.timing,
                    "triton": run.triton_version,
                    "run": run.run_id,
                }
