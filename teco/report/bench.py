"""A bench's results, for the terminal and as CSV."""

import csv
import io
from pathlib import Path

from rich.console import Console

from teco.records.results.bench import BENCH_FILE, BENCH_TABLE, BenchEntry, BenchResult
from teco.records.text import counted, one_line, printable
from teco.report.rendering import add_row, cost_in_words, estimate_warning, new_table, section

_FORMULA_STARTS = ("=", "+", "-", "@")


def show_bench(console: Console, result: BenchResult) -> None:
    table = new_table("file", f"speedup\n{result.timing}", "strategy", "time", numeric=(1, 3))
    done = [entry for entry in result.entries if entry.status != "pending"]
    for entry in sorted(done, key=lambda entry: (entry.status == "failed", -entry.speedup)):
        speedup = "failed" if entry.status == "failed" else f"{entry.speedup:.2f}x"
        add_row(table, one_line(entry.name), speedup, ", ".join(entry.strategies), in_words(entry.seconds))
    if done:
        console.print(table)
        unchanged = [f"{one_line(each.name)}: {one_line(each.why_unchanged)}" for each in done if each.why_unchanged]
        section(console, "No improvement", unchanged)
        section(console, "Failed", [f"{one_line(entry.name)}: {entry.reason}" for entry in done if entry.reason])
        console.print(
            f"\n{result.speedup:.2f}x {result.timing} on {result.gpu} (geometric mean, with failures as 1.0)",
            style="bold green" if result.improved else "bold",
        )
        console.print(
            f"{result.improved} of {len(done)} improved ({result.share_improved:.0%}), {result.failed} failed"
        )
        for line in answers_in_words(result):
            console.print(line)
        estimate_warning(console, result.estimate_error)
    if result.pending:
        console.print(
            f"Not finished, and not in these figures: {result.pending} of {len(result.entries)}", style="bold"
        )
    console.print(f"{in_words(result.seconds)}, {cost_in_words(result.settings.model, result.usage)}\n")
    for label, name in (("JSON", BENCH_FILE), ("CSV", BENCH_TABLE)):
        console.print(printable(f"{label + ':':6}{Path(result.folder, name)}"), soft_wrap=True)


def answers_in_words(result: BenchResult) -> list[str]:
    """A line on the PyTorch files and benchmark problems, if there are any."""
    if result.share_correct is None or result.share_faster is None:
        return []
    count = counted(sum(entry.correct is not None for entry in result.entries), "problem")
    correct, faster = result.share_correct, result.share_faster
    return [f"Of {count} in PyTorch, {correct:.0%} are correct in Triton, and {faster:.0%} are faster"]


def bench_csv(result: BenchResult) -> str:
    text = io.StringIO()
    rows = [_row(entry, result) for entry in result.entries]
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows({name: _without_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def is_bench_csv(start: bytes) -> bool:
    return start.startswith(b"name,status,speedup,timing,gpu,")


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _row(entry: BenchEntry, result: BenchResult) -> dict[str, str | float | None]:
    return {
        "name": entry.name,
        "status": entry.status,
        "speedup": None if entry.status == "pending" else round(entry.speedup, 4),
        "timing": result.timing,
        "gpu": result.gpu,
        "strategies": ", ".join(entry.strategies),
        "reason": entry.reason,
        "trials": entry.trials,
        "seconds": round(entry.seconds, 1),
        "tokens": entry.usage.tokens,
        "dollars": entry.usage.dollars,
        "file": entry.file,
        "module": entry.module,
        "journal": entry.journal,
        "why_unchanged": entry.why_unchanged,
        "correct": entry.correct,
    }


def _without_formula(value: str | float | None) -> str | float | None:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value).replace("\n", " ")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
