"""The notebook's tables and curves. Runs are aggregated only within one GPU, and one kind of timing."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from teco.knowledge.claims import Lesson
from teco.knowledge.names import known_family, normal_gpu
from teco.knowledge.schema import Attempt, RunRecord
from teco.records.run.strategy import FAMILIES
from teco.records.timing import Timing, common_timing, geometric_mean
from teco.report.html.plot import LogScale, Plot, Point, Series, Tick, slots, thinned

MOST_RUNS = 5000
WINDOW = 10  # runs in the curves' moving mean
Row = dict[str, str | int | float | None]  # as marimo's tables take them


def select(runs: Iterable[RunRecord], gpu: str, timing: Timing, family: str | None = None) -> list[RunRecord]:
    return [
        run
        for run in runs
        if (normal_gpu(run.gpu), run.timing) == (normal_gpu(gpu), timing)
        and (family is None or any(known_family(each.strategy.family) == family for each in run.attempts))
    ]


def run_rows(runs: Iterable[RunRecord]) -> list[Row]:
    return [
        {
            "run": run.run_id,
            "kernel": f"{run.target} in {PurePath(run.file).name}",
            f"speedup, {run.timing}": round(run.speedup, 2) if run.has_result else None,
            "winners": ", ".join(dict.fromkeys(winner.strategy.name for winner in run.winners)),
            "kind": run.kind,
            "status": run.status,
            "model": run.model,
            "dollars": run.cost.dollars,
            "tags": ", ".join(run.characteristics.tags),
        }
        for run in runs
    ]


def pattern_rows(runs: Sequence[RunRecord], family: str | None = None) -> list[Row]:
    """Counted as the front matter of the pattern files is."""
    by_family: dict[str, list[Attempt]] = {}
    for attempt in (each for run in runs for each in run.counted):
        by_family.setdefault(known_family(attempt.strategy.family), []).append(attempt)
    rows: list[Row] = []
    for name, attempts in sorted(by_family.items(), key=lambda pair: -len(pair[1])):
        speedups = [each.gain for each in attempts if each.outcome != "failed" and each.gain]
        median = round(statistics.median(speedups), 2) if speedups else None
        rows.append(
            {
                "family": name,
                "attempts": len(attempts),
                "wins": sum(each.outcome == "won" for each in attempts),
                "failures": sum(each.outcome == "failed" for each in attempts),
                f"median speedup, {_timing(runs)}": median,
                "idea": FAMILIES[name],
            }
        )
    return [row for row in rows if family in (None, row["family"])]


def lesson_rows(lessons: dict[str, Lesson], gpu: str | None, timing: Timing, family: str | None = None) -> list[Row]:
    return [
        {
            "lesson": lesson.text,
            "status": lesson.status,
            "family": lesson.family,
            f"for, {timing}": sum(each.supports for each in lesson.evidence if each.timing == timing),
            f"against, {timing}": sum(not each.supports for each in lesson.evidence if each.timing == timing),
            "evidence without a time": sum(each.timing is None for each in lesson.evidence),
            "path": path,
        }
        for path, lesson in lessons.items()
        if family in (None, lesson.family)
        and (gpu is None or not lesson.conditions.gpus or normal_gpu(gpu) in map(normal_gpu, lesson.conditions.gpus))
    ]


def first_trial_regret(run: RunRecord) -> float | None:
    """The time of each tuning's first trial over that of its best, as a geometric mean. 1.0 is a perfect guess."""
    ratios = []
    for attempt in (each for each in run.attempts if len(each.trials) > 1):
        for case, first in enumerate(attempt.trials[0].times):
            if first:
                times = [time for trial in attempt.trials if trial.times and (time := trial.times[case])]
                ratios.append(first / min(times, key=lambda time: time.ms))
    return geometric_mean(ratios) if ratios else None


def learning_curves(runs: Sequence[RunRecord]) -> list[Plot]:
    """`runs` come newest first, as the store gives them."""
    done = [run for run in reversed(runs) if run.kind == "optimize" and run.has_result]
    measures: dict[str, list[float | None]] = {
        "first trial's time over the best trial's": [first_trial_regret(run) for run in done],
        "speedup": [run.speedup for run in done],
    }
    return [_curve(title, done, values) for title, values in measures.items() if any(values)]


def _curve(title: str, runs: Sequence[RunRecord], values: Sequence[float | None]) -> Plot:
    xs = slots(len(runs))
    known = [(x, run, value) for x, run, value in zip(xs, runs, values, strict=True) if value]
    ratios = [value for _, _, value in known]
    y = LogScale([1.0, *ratios])
    each = tuple(Point(x, y(value), f"{run.run_id}: {value:.2f}x") for x, run, value in known)
    means = tuple(
        Point(x, y(geometric_mean(ratios[max(0, end - WINDOW) : end]))) for end, (x, _, _) in enumerate(known, 1)
    )
    series = (
        Series("one run", "original", each, line=False),
        Series(f"geometric mean of the last {WINDOW}", "new", means, dots=False),
    )
    ticks = thinned([Tick(x, str(number)) for number, x in enumerate(xs, 1)])
    return Plot(_timing(runs), "runs, oldest first", title, ticks, y.ticks(), series)


def _timing(runs: Sequence[RunRecord]) -> Timing:
    return common_timing(case.baseline for run in runs for case in run.cases)
