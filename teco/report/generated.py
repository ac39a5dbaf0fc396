"""Terminal output of `teco capture` and `teco inductor`."""

from pathlib import Path

from rich.console import Console

from teco.records.results.capture import GeneratedWorkload, KernelList
from teco.records.text import printable
from teco.report.rendering import add_row, new_table, section

_VERDICTS = {
    "pass": "The original passes its checks with it.",
    "fail": "The original does not pass with it, and either may be at fault.",
    "unchecked": "No values could be compared on this machine.",
}


def show_generated(console: Console, result: GeneratedWorkload) -> None:
    if result.cases:
        table = new_table("case", "calls", numeric=[1])
        for item in result.cases:
            add_row(table, item.case, f"{item.calls:,}")
        console.print(table)
    side = f", with integer contents in {Path(result.side_file).name}" if result.side_file else ""
    verdict = "It is not complete yet." if result.unfilled else _VERDICTS[result.verdict]
    console.print(printable(f"The spec of {result.target} is {result.spec}{side}. {verdict}"), soft_wrap=True)
    section(console, "Why", result.reasons)
    section(console, "Notes", result.notes)
    console.print("\nNext" if result.verdict == "pass" else "\nOnce that is fixed", style="bold")
    console.print(f"  {printable(result.next_command)}", soft_wrap=True)


def show_kernels(console: Console, listed: KernelList) -> None:
    table = new_table("", "kernel", "kind", "sizes", "launches", "MB", numeric=[0, 4, 5])
    for item in listed.kernels:
        size = "" if item.bytes is None else f"{item.bytes / 1e6:,.1f}"
        add_row(table, str(item.number), item.name, item.kind.replace("_", " "), item.sizes, str(item.launches), size)
    console.print(table)
    section(console, "Not supported", [f"{k.number}: {k.unsupported}" for k in listed.kernels if k.unsupported])
    section(console, "Notes", listed.notes)
    console.print("\nMB is the size of one launch's arguments. Add a kernel's number or name to make it a workload.")
