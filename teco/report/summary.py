"""The top of a report, shared by HTML and Markdown: the verdict, the speedup and the caveats."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from teco.records.results import GRAPH_WARNING, OptimizedCase, OptimizeResult
from teco.records.results.bench import BenchEntry, BenchResult
from teco.records.run.journal import UNSOUND_NOTE, Chosen
from teco.records.run.state import RunState
from teco.records.text import counted
from teco.records.timing import Timing, geometric_mean
from teco.report.bench import answers_in_words, in_words
from teco.report.rendering import cost_in_words
from teco.report.report_data import ReportData

ORIGINAL = "original"  # as OptimizedCase.strategy has it
Outcome = Literal["improved", "unchanged", "unfinished"]
_LONG_INPUT = re.compile(r" \([^()]{60,}\)| \[input: .{60,}")


@dataclass(frozen=True)
class Summary:
    """The headline of a report on a run or a bench."""

    title: str
    outcome: Outcome
    gain: str  # "2.46x", or words where there is none
    timing: Timing
    gpu: str
    verdict: str
    limits: tuple[str, ...]
    not_checked: tuple[str, ...]
    cost: str
    reason: str | None = None  # why nothing won, and what to try


def summarise_run(dossier: ReportData) -> Summary:
    state, started = dossier.state, dossier.state.started
    result = state.finished.result if state.finished else None
    outcome: Outcome = "unfinished" if result is None else "improved" if result.speedup > 1 else "unchanged"
    trials = sum(len(node.trials) for node in state.nodes.values())
    took = f"{in_words(result.seconds)}, " if result else ""
    return Summary(
        title=f"{started.workload.target.name} in {PurePath(started.workload.file).name}",
        outcome=outcome,
        gain="Unfinished" if result is None else f"{result.speedup:.2f}x" if result.speedup > 1 else "No improvement",
        timing=started.timing,
        gpu=started.gpu,
        verdict=_run_verdict(state),
        limits=tuple(_run_limits(dossier)),
        not_checked=result.not_checked if result else _not_checked_so_far(state),
        cost=f"{took}{counted(trials, 'trial')}, {cost_in_words(state.settings.model, state.usage)}",
        reason=result.reason if result else None,
    )


def summarise_bench(bench: BenchResult, not_checked: Sequence[Sequence[str]]) -> Summary:
    """`not_checked` holds each run's items."""
    done = len(bench.entries) - bench.pending
    limits = [*_estimate_limit(bench.timing, bench.estimate_error)]
    if bench.pending:
        limits.append(f"Not finished, and not in these figures: {bench.pending} of {len(bench.entries)} files.")
    if bench.settings.allow_lower_precision:
        limits.append("Lower precision than the original's was allowed.")
    if stopped := sum(1 for entry in bench.entries if entry.stopped):
        limits.append(f"The search stopped early on {counted(stopped, 'file')}.")
    gaps = Counter(gap for items in not_checked for gap in dict.fromkeys(map(abridged, items)))
    common = [(text, count) for text, count in gaps.most_common(5) if count > 1] or gaps.most_common(5)
    others = len(gaps) - len(common)
    rest = [f"{counted(others, 'other item')}, in the runs' own reports"] * bool(others)
    return Summary(
        title=f"Bench of {counted(len(bench.entries), 'file')}",
        outcome="improved" if bench.improved else "unchanged" if done else "unfinished",
        gain=f"{bench.speedup:.2f}x" if bench.improved else "No improvement" if done else "Unfinished",
        timing=bench.timing,
        gpu=bench.gpu,
        verdict=(
            f"{bench.improved} of {done} improved ({bench.share_improved:.0%}), and {bench.failed} failed. "
            "The gain is the geometric mean, with failures as 1.0."
            + "".join(f" {line}." for line in answers_in_words(bench))
        ),
        limits=tuple(limits),
        not_checked=(*(f"{text} ({counted(count, 'run')})" for text, count in common), *rest),
        cost=f"{in_words(bench.seconds)}, {cost_in_words(bench.settings.model, bench.usage)}",
    )


def ranked(bench: BenchResult) -> list[BenchEntry]:
    order = ("improved", "failed", "unchanged", "pending")
    return sorted(bench.entries, key=lambda entry: (order.index(entry.status), -entry.speedup))


def case_results(state: RunState) -> tuple[OptimizedCase, ...]:
    """For an unfinished run, each case's best time so far, which is unconfirmed."""
    if state.finished:
        return state.finished.result.cases
    cases = []
    for index, (item, original) in enumerate(zip(state.started.workload.cases, state.baseline, strict=True)):
        faster = [
            (time.ms, node.step.strategy.name)
            for node in state.nodes.values()
            for leader in node.leaders
            if (time := leader.times[index]) and original / time > state.started.margin
        ]
        cases.append(OptimizedCase(item.case.label, original.ms, *min(faster, default=(original.ms, ORIGINAL))))
    return tuple(cases)


def speedup_in_words(case: OptimizedCase) -> str:
    interval = " ({:.2f} to {:.2f})".format(*case.speedup_interval) if case.speedup_interval else ""
    return f"{case.baseline_ms / case.ms:.2f}x{interval}"


def what_runs(result: OptimizeResult) -> str:
    """In a module without a gain."""
    return "a checked Triton version" if result.torch and result.served else "the original"


def notes_of(state: RunState) -> tuple[str, ...]:
    return state.finished.result.notes if state.finished else (*state.started.workload.notes, *state.notes)


def winners(state: RunState) -> Iterator[tuple[Chosen, str]]:
    """Each variant of the emitted module, with its diff against the original."""
    for chosen in state.finished.chosen if state.finished else ():
        yield chosen, diff(state.started.workload.source, chosen.leader.source)


def diff(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.rstrip("\n").split("\n"), after.rstrip("\n").split("\n"), lineterm="")
    return "\n".join(list(lines)[2:])


def abridged(text: str) -> str:
    """The text without the long argument list by which a check identifies a call."""
    return _LONG_INPUT.sub("", text)


def _run_verdict(state: RunState) -> str:
    if state.finished is None:
        gain = geometric_mean([case.baseline_ms / case.ms for case in case_results(state)], state.weights)
        best = f" The best so far is {gain:.2f}x, {state.started.timing} and unconfirmed."
        return "The run was interrupted, or is still running. It has no module to merge." + best * (gain > 1)
    result = state.finished.result
    if result.speedup <= 1:
        return f"The module runs {what_runs(result)}."
    faster = sum(case.ms < case.baseline_ms for case in result.cases)
    cases = counted(len(result.cases), "case")
    passed = f"The module passed every check that could run, and is faster on {faster} of {cases}"
    if result.torch:
        return f"{passed}. The gain is over {result.torch.rival}."
    return (
        f"{passed}. Of the geometric mean, {result.tuning_speedup:.2f}x is from tuning "
        f"and {result.speedup / result.tuning_speedup:.2f}x from rewriting."
    )


def _run_limits(data: ReportData) -> Iterator[str]:
    state, started = data.state, data.state.started
    result = state.finished.result if state.finished else None
    yield from _estimate_limit(started.timing, data.estimate_error)
    if result and result.speedup > 1 and started.timing == "estimated":
        yield f"Measure it on a GPU before merging: teco confirm {started.run_id}"
    if result and result.stopped:
        yield f"The search stopped early: {result.stopped}."
    if data.went_on:
        yield "The run was resumed and did not finish again. The gain is that of its earlier result."
    if result is None or result.interrupted or data.went_on:
        yield f"To resume: teco optimize --resume {started.run_id}"
    if state.settings.allow_lower_precision:
        yield "Lower precision than the original's was allowed."
    if state.settings.cuda_graph:
        yield GRAPH_WARNING
    yield from (f"{case.host_line(started.timing)}." for case in (result.cases if result else ()) if case.host_bound)
    if any(note.startswith(UNSOUND_NOTE) for note in state.notes):
        yield "The original is unsound, and only its defined values were compared. See the notes."
    yield from (f"{line}." for line in (result.torch_lines() if result else ()))
    yield from _entry_limits(data)
    for case in result.cases if result else ():
        if case.torch_reference_ms is not None and case.torch_reference_ms < case.ms:
            yield f"On {case.case}, the torch reference is faster still: {case.torch_reference_ms:.4g} ms, measured."


def _entry_limits(data: ReportData) -> Iterator[str]:
    workload, runs = data.state.started.workload, data.entry_runs
    others = {name: name for name in workload.entries}
    others |= {run.target: f"{run.target} (teco report {run.run_id})" for run in runs}
    others.pop(workload.target.name, None)
    if others:
        yield f"This covers one of {len(others) + 1} entry points. The file also has {', '.join(others.values())}."
    if len(runs) > 1:
        yield f"For the joint module and its patch: teco optimize --resume {runs[0].run_id}"


def _estimate_limit(timing: Timing, error: str | None) -> Iterator[str]:
    if timing == "estimated":
        yield "Every time is an estimate, not a measurement." + (f" The cost model has a {error}." if error else "")


def _not_checked_so_far(state: RunState) -> tuple[str, ...]:
    gaps = [text for verdict in state.verdicts.values() if verdict.status == "pass" for text in verdict.not_checked]
    return ("no module has had the final checks, or been timed beside the original", *dict.fromkeys(gaps))
