"""The Markdown summary for a pull request. Text from users and models cannot become markup, links or mentions."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from teco.records.results.bench import BenchResult
from teco.records.run.state import RunState
from teco.report import summary
from teco.report.escaping import cell, code_span, diff_block, prose, table
from teco.report.report_data import ReportData

MOST_CHARACTERS = 60_000  # GitHub takes 65,536
_MOST_ITEMS = 15
_LONGEST_REASON = 2_000


def is_summary(text: str) -> bool:
    """Whether TECO wrote it, judging by its heading and its footer."""
    return text.startswith("### ") and text.rstrip().rpartition("\n")[2].startswith(("TECO run `", "TECO bench: "))


def run_markdown(dossier: ReportData) -> str:
    state, head = dossier.state, summary.summarise_run(dossier)
    after = "new" if state.finished else "best so far"
    rows = [
        (
            cell(case.case),
            f"{case.baseline_ms:.4g}",
            f"{case.ms:.4g}",
            summary.speedup_in_words(case),
            cell(case.strategy) + (f": {cell(case.regime)}" if case.regime else ""),
        )
        for case in summary.case_results(state)
    ]
    headers = ("case", *(f"{name}, {head.timing}" for name in ("original ms", f"{after} ms", "speedup")), "strategy")
    changes = []
    for chosen, diff in summary.winners(state):
        strategy = state.nodes[chosen.node].step.strategy
        changes += [
            f"**Change:** {code_span(strategy.name)} ({prose(strategy.origin_in_words)}). {prose(strategy.idea)}",
            f"<details><summary>Diff</summary>\n\n{diff_block(diff)}\n\n</details>",
        ]
    notes = [note for note in summary.notes_of(state) if summary.abridged(note) not in head.limits]
    blocks = [table(headers, (1, 2, 3), rows), *_coverage(state), *_list("Notes", notes), *changes]
    return _document(head, blocks, f"TECO run {code_span(state.started.run_id)}")


def bench_markdown(bench: BenchResult, not_checked: Sequence[Sequence[str]]) -> str:
    entries = summary.ranked(bench)
    rows = [
        (cell(entry.name), f"{entry.speedup:.2f}x", cell(", ".join(entry.strategies)))
        for entry in entries
        if entry.status == "improved"
    ]
    blocks = [table(("improved file", f"speedup, {bench.timing}", "strategy"), (1,), rows)] if rows else []
    blocks += _list("Failed", [f"{entry.name}: {entry.reason}" for entry in entries if entry.status == "failed"])
    blocks += _list("No improvement", [f"{each.name}: {each.why_unchanged}" for each in entries if each.why_unchanged])
    return _document(summary.summarise_bench(bench, not_checked), blocks, "TECO bench")


def _document(head: summary.Summary, blocks: Iterable[str], source: str) -> str:
    """The verdict and the limits always fit. Any other block is left out whole if it does not."""
    heading = f"### {prose(head.title)}: {head.gain}, {head.timing} on {code_span(head.gpu)}"
    verdict = f"{head.verdict} {prose(head.reason, _LONGEST_REASON)}" if head.reason else head.verdict
    kept = [heading, verdict, *_list("Limits", head.limits), *_list("Not checked", head.not_checked)]
    footer = f"{source}: {prose(head.cost)}."
    for block in blocks:
        fits = sum(map(len, kept)) + len(block) < MOST_CHARACTERS
        kept.append(block if fits else "*Something too long for a pull request is left out here.*")
    return "\n\n".join([*kept, footer]) + "\n"


def _coverage(state: RunState) -> Iterator[str]:
    if state.finished:
        result = state.finished.result
        yield from _list("Served", result.served)
        yield from _list("Not served", result.not_served)
        if result.configs:  # its folder means nothing to the reader of a pull request
            yield f"**Config table:** {code_span(PurePath(result.configs).name)}"


def _list(title: str, items: Sequence[str]) -> Iterator[str]:
    lines = [f"- {prose(summary.abridged(item))}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"- and {len(items) - _MOST_ITEMS:,} more, in the full report")
    if lines:
        yield f"**{title}**\n\n" + "\n".join(lines)
