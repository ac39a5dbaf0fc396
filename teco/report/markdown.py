"""The Markdown summary for a pull request. Text from users and models cannot become markup, links or mentions."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from teco.records.results.bench import BenchResult
from teco.records.text import counted, one_line
from teco.report.escaping import visible
from teco.report.report_data import ReportData
from teco.report.summary import (
    Summary,
    abridged,
    case_results,
    notes_of,
    ranked,
    speedup_in_words,
    summarise_bench,
    summarise_run,
    winners,
)

MOST_CHARACTERS = 60_000  # GitHub takes 65,536
_MOST_ITEMS, _MOST_ROWS, _LONGEST_ITEM, _LONGEST_CELL = 15, 200, 600, 120
_LONGEST_REASON = 2_000
_PLAIN_WORD = re.compile(r"""[("']*(\$?\d+([.,]\d+)*x?|[^\W_]+([-'][^\W_]+)*|`[\w.]+`)[)"',.;:%]*""")


def run_markdown(dossier: ReportData) -> str:
    state, summary = dossier.state, summarise_run(dossier)
    after = "new" if state.finished else "best so far"
    rows = [
        (
            _cell(case.case),
            f"{case.baseline_ms:.4g}",
            f"{case.ms:.4g}",
            speedup_in_words(case),
            _cell(case.strategy) + (f": {_cell(case.regime)}" if case.regime else ""),
        )
        for case in case_results(state)
    ]
    headers = ("case", *(f"{name}, {summary.timing}" for name in ("original ms", f"{after} ms", "speedup")), "strategy")
    changes = []
    for chosen, diff in winners(state):
        strategy = state.nodes[chosen.node].step.strategy
        fence = "`" * max(3, _longest_backticks(diff) + 1)
        changes += [
            f"**Change:** {_code(strategy.name)} ({strategy.origin.replace('_', '-')}). {_prose(strategy.idea)}",
            f"<details><summary>Diff</summary>\n\n{fence}diff\n{visible(diff)}\n{fence}\n\n</details>",
        ]
    notes = [note for note in notes_of(state) if abridged(note) not in summary.limits]
    blocks = [_table(headers, (1, 2, 3), rows), *_list("Notes", notes), *changes]
    return _document(summary, blocks, f"TECO run {_code(state.started.run_id)}")


def bench_markdown(bench: BenchResult, not_checked: Sequence[Sequence[str]]) -> str:
    entries = ranked(bench)
    rows = [
        (_cell(entry.name), f"{entry.speedup:.2f}x", _cell(", ".join(entry.strategies)))
        for entry in entries
        if entry.status == "improved"
    ]
    blocks = [_table(("improved file", f"speedup, {bench.timing}", "strategy"), (1,), rows)] if rows else []
    blocks += _list("Failed", [f"{entry.name}: {entry.reason}" for entry in entries if entry.status == "failed"])
    blocks += _list("No improvement", [f"{each.name}: {each.why_unchanged}" for each in entries if each.why_unchanged])
    return _document(summarise_bench(bench, not_checked), blocks, "TECO bench")


def _document(summary: Summary, blocks: Iterable[str], source: str) -> str:
    """The verdict and the limits always fit. Any other block is left out whole if it does not."""
    heading = f"### {_prose(summary.title)}: {summary.gain}, {summary.timing} on {_code(summary.gpu)}"
    verdict = f"{summary.verdict} {_prose(summary.reason, _LONGEST_REASON)}" if summary.reason else summary.verdict
    kept = [heading, verdict, *_list("Limits", summary.limits), *_list("Not checked", summary.not_checked)]
    footer = f"{source}: {_prose(summary.cost)}."
    for block in blocks:
        fits = sum(map(len, kept)) + len(block) < MOST_CHARACTERS
        kept.append(block if fits else "*Something too long for a pull request is left out here.*")
    return "\n\n".join([*kept, footer]) + "\n"


def _list(title: str, items: Sequence[str]) -> Iterator[str]:
    lines = [f"- {_prose(abridged(item))}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"- and {len(items) - _MOST_ITEMS:,} more, in the full report")
    if lines:
        yield f"**{title}**\n\n" + "\n".join(lines)


def _table(headers: Sequence[str], numeric: Sequence[int], rows: Sequence[Sequence[str]]) -> str:
    rule = ["--:" if index in numeric else "---" for index in range(len(headers))]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (headers, rule, *rows[:_MOST_ROWS]))
    return table + f"\n\nAnd {counted(len(rows) - _MOST_ROWS, 'more row')}." * (len(rows) > _MOST_ROWS)


def _prose(text: str, limit: int = _LONGEST_ITEM) -> str:
    """Plain words stay, and all else becomes code. Backslashes would not stop a link or a mention."""
    words = one_line(visible(text), limit).split()
    plain = [bool(_PLAIN_WORD.fullmatch(word)) for word in words]
    if words and re.fullmatch(r"\d+[.)]", words[0]):  # it would start a list
        plain[0] = False
    runs = itertools.groupby(zip(plain, words, strict=True), key=lambda pair: pair[0])
    texts = [(is_plain, " ".join(word for _, word in run)) for is_plain, run in runs]
    return " ".join(text if is_plain else _code(text, _LONGEST_ITEM) for is_plain, text in texts)


def _cell(text: str) -> str:
    return _code(text).replace("|", "\\|")


def _code(text: str, limit: int = _LONGEST_CELL) -> str:
    line = one_line(visible(text), limit)
    ticks, padding = "`" * (_longest_backticks(line) + 1), " " * ("`" in line)
    return f"{ticks}{padding}{line}{padding}{ticks}" if line else ""


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
