"""Terminal output of `teco reflect`, `teco learn` and `teco experiment`."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from teco.records.results.learning import ClaimChange, ExperimentResult, LearnResult, ReflectResult
from teco.records.text import one_line, printable
from teco.report.rendering import add_row, cost_in_words, estimate_warning, new_table, section

_MOST_MISSING = 20
_STYLES = {"supported": "bold green", "refuted": "bold red", "undecided": "bold yellow"}


def show_reflection(console: Console, result: ReflectResult) -> None:
    _changes(console, result.changes)
    section(console, "Notes", result.notes)
    _summary(console, f"Runs read: {result.runs}. Lessons added or changed: {len(result.changes)}.", result)


def show_study(console: Console, result: LearnResult) -> None:
    _changes(console, result.changes)
    missing = [f"{each}, in {each.source}" for each in result.missing_api[:_MOST_MISSING]]
    if more := len(result.missing_api) - len(missing):
        missing.append(f"and {more} more, which --json lists")
    section(console, f"Not in Triton {result.triton_version}, so passages that use these were left out", missing)
    section(console, "Notes", result.notes)
    read = f"Documents: {result.documents}" if result.documents else f"The API of Triton {result.triton_version}"
    counts = f"passages: {result.passages}, new hypotheses: {len(result.changes)}, known ones: {result.already_known}"
    _summary(console, f"{read}, {counts}.", result)
    if result.changes:
        console.print("They are untested. To test one: teco experiment FILE")


def show_experiment(console: Console, result: ExperimentResult) -> None:
    section(console, one_line(result.hypothesis), [one_line(result.text, 700)])
    title = one_line(f"The factor changed in {result.file}: {result.factor}", 4096)
    section(console, title, result.diff.splitlines()[2:])
    if result.cases:
        table = new_table(
            "case", "control ms", "treatment ms", f"speedup\n{result.timing}", "effect", numeric=(1, 2, 3)
        )
        for case in result.cases:
            interval = " ({:.2f} to {:.2f})".format(*case.speedup_interval) if case.speedup_interval else ""
            times = f"{case.control_ms:.4g}", f"{case.treatment_ms:.4g}", f"{case.speedup:.2f}x{interval}"
            add_row(table, case.case, *times, case.effect.replace("_", " "))
        console.print(table)
        estimate_warning(console, result.estimate_error)
    section(console, "Notes", result.notes)
    verdict = (result.verdict.upper(), _STYLES[result.verdict])
    console.print(Text.assemble("\n", verdict, printable(f" on {result.gpu}; {result.reason}")))
    console.print(f"Run {result.run_id}, {cost_in_words(result.model, result.usage)}")


def _changes(console: Console, changes: Sequence[ClaimChange]) -> None:
    for kind in dict.fromkeys(each.change for each in changes):
        lines = [f"{each.path}\n{one_line(each.text, 400)}" for each in changes if each.change == kind]
        section(console, kind.replace("_", " ").capitalize(), lines)


def _summary(console: Console, text: str, result: ReflectResult | LearnResult) -> None:
    console.print(printable(f"\n{text} Used {cost_in_words(result.model, result.usage)}."), style="bold")
