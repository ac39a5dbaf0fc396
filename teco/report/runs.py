"""Terminal output of `teco runs`."""

from rich.console import Console

from teco.records.results.report import ListedRun, RunList
from teco.records.text import one_line


def show_runs(console: Console, listed: RunList) -> None:
    """One line a run however narrow the terminal is, so that ids can be copied and lines searched."""
    if not listed.runs:
        console.print(f"No runs in {one_line(listed.knowledge, 4096)} yet.", soft_wrap=True)
        return
    rows = [("run", "speedup", "gpu", "target", ""), *map(_cells, listed.runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        console.print(line.rstrip(), style=None if number else "bold", soft_wrap=True)
    if listed.more:
        console.print("There are older ones: raise --limit.")


def _cells(run: ListedRun) -> tuple[str, ...]:
    marks = {
        "latest": run.latest,
        "experiment": run.kind == "experiment",
        "interrupted": run.status == "interrupted" and run.speedup is not None,
        one_line(run.model or "", 40): bool(run.model),
    }
    speedup = "unfinished" if run.speedup is None else f"{run.speedup:.2f}x {run.timing}"
    words = ", ".join(mark for mark, holds in marks.items() if holds)
    return one_line(run.run_id), speedup, one_line(run.gpu, 40), one_line(run.target, 40), words
