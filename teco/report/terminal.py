"""Terminal output of `teco check`, `profile`, `optimize` and `doctor`."""

import shlex
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from teco.records.profile import Finding, Launch
from teco.records.results import GRAPH_WARNING, CheckResult, DoctorResult, OptimizedCase, OptimizeResult, ProfileResult
from teco.records.text import printable
from teco.records.timing import Timing
from teco.report.rendering import add_row, cost_in_words, estimate_warning, new_table, section
from teco.report.summary import speedup_in_words, what_runs

_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "unchecked": "bold yellow"}
_STATUS_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def show_check(console: Console, result: CheckResult) -> None:
    if seen := result.seen:
        console.print(printable(f"{seen.target}, called as in {seen.workload}"), style="bold")
        section(console, "Timed cases", seen.cases)
        section(console, "Launches", seen.launches)
        section(console, "Gradients checked", [", ".join(seen.gradients) or "none"])
        section(console, "Writes to", [", ".join(seen.mutated) or "no argument"])
        section(console, "Aliasing", seen.aliases or ["none"])
        section(console, f"Tolerances against the {result.compared_with}", seen.tolerances)
    if (coverage := result.coverage) and coverage.guards:
        total = f"{coverage.both_ways} of {coverage.guards} comparisons and clamps went both ways"
        section(console, "Coverage of the original", [total, *coverage.unreached])
    section(console, "Notes", [*result.notes, *([result.suite.line(real_gpu=result.real_gpu)] if result.suite else ())])
    section(console, "Not checked", result.not_checked)
    section(console, "Warnings", result.warnings)
    section(console, "Reasons", result.reasons)
    device = result.gpu if result.real_gpu else f"a virtual {result.gpu}"
    verdict = Text.assemble("\n", (result.verdict.upper(), _VERDICT_STYLES[result.verdict]), f" on {device}")
    if result.verdict == "pass":
        is_compared = result.has_candidate or result.compared_with == "reference"
        found = f"matches the {result.compared_with}" if is_compared else "no fault found"
        verdict.append(f": {found} on {result.calls_verified} kinds of call")
    console.print(verdict)


def show_profile(console: Console, result: ProfileResult) -> None:
    table = new_table("case", f"ms, {result.timing}", "of roofline", "launches", numeric=(1, 2))
    for case in result.cases:
        share = "" if case.roofline_share is None else f"{case.roofline_share:.0%} ({case.bound})"
        steps = [*dict.fromkeys(map(_launch, case.launches)), *([", ".join(case.torch_ops)] if case.torch_ops else [])]
        add_row(table, case.case, f"{case.ms:.4g}", share, "\n".join(steps))
    console.print(printable(result.gpu), style="bold")
    console.print(table)
    estimate_warning(console, result.estimate_error)
    _findings(console, "Findings", result.findings)
    section(console, "Notes", result.notes)


def show_optimization(console: Console, result: OptimizeResult) -> None:
    section(console, "Notes", result.notes)
    section(console, "Not checked", result.not_checked)
    section(console, "Lessons stored", result.lessons)
    _findings(console, "Remaining bottlenecks", result.findings_after[:3])
    table = new_table("case", "original ms", "new ms", f"speedup\n{result.timing}", "strategy", numeric=(1, 2, 3))
    for case in result.cases:
        add_row(table, case.case, f"{case.baseline_ms:.4g}", f"{case.ms:.4g}", speedup_in_words(case), case.strategy)
    console.print(table)
    regimes = dict.fromkeys(f"{case.strategy}: {case.regime}" for case in result.cases if case.regime)
    for line in [*regimes, "original: any other call"] if len(regimes) > 1 else ():
        console.print(printable(line))
    section(console, "Served", result.served)
    section(console, "Not served", result.not_served)
    section(console, f"Also {result.timing}", [line for case in result.cases for line in _extras(case, result.timing)])
    section(console, "Against PyTorch" if result.torch else "The suite", result.torch_lines())
    if result.speedup > 1:
        rewriting = result.speedup / result.tuning_speedup
        split = f"geometric mean; {result.tuning_speedup:.2f}x from tuning, {rewriting:.2f}x from rewriting"
        split = f"geometric mean, over {result.torch.rival}" if result.torch else split
        console.print(f"{result.speedup:.2f}x {result.timing} on {result.gpu} ({split})", style="bold green")
    else:
        runs = what_runs(result)
        console.print(f"No improvement ({result.timing}, {result.gpu}): the module runs {runs}.", style="bold")
        if result.reason:
            console.print(printable(result.reason), soft_wrap=True)
    if result.cuda_graph:
        console.print(GRAPH_WARNING)
    estimate_warning(console, result.estimate_error)
    if result.estimate_error:
        console.print(f"To measure the best candidates on a GPU: teco confirm {result.run_id}", soft_wrap=True)
    if result.stopped and result.stopped not in (result.reason or ""):
        console.print(printable(f"The search stopped early: {result.stopped}."))
    console.print(f"{result.seconds:.0f} s, {result.trials} trials, {cost_in_words(result.model, result.usage)}\n")
    paths = {"Module": result.module, "Patch": result.patch, "Test": result.test, "Configs": result.configs}
    for label, path in (paths | {"Solution": result.solution}).items():
        if path:
            console.print(printable(f"{label + ':':7} {path}"), soft_wrap=True)
    console.print(printable(f"To report on it: teco report {shlex.quote(result.journal)}"), soft_wrap=True)
    if result.patch or result.served:
        without_gpu = "TRITON_INTERPRET=1 " * (result.timing == "estimated")
        console.print(printable(f"To test it: {without_gpu}pytest {shlex.quote(result.test)}"), soft_wrap=True)
    if result.patch:
        undo = " -R" * result.applied
        command = f"git -C {shlex.quote(result.patch_root or '.')} apply{undo} {shlex.quote(result.patch)}"
        patched = ", ".join(result.patched_tables) or result.file
        words = f"Applied to {patched}. To undo that" if result.applied else "To apply it"
        console.print(printable(f"{words}: {command}"), soft_wrap=True)


def show_doctor(console: Console, result: DoctorResult) -> None:
    for item in result.checks:
        status = (f"{item.status:8}", _STATUS_STYLES[item.status])
        console.print(Text.assemble(status, (f"{item.name}: ", "bold"), printable(item.detail)), soft_wrap=True)
        if item.fix:
            console.print(f"{'':8}Fix: {printable(item.fix)}", soft_wrap=True)


def _extras(case: OptimizedCase, timing: Timing) -> Iterable[str]:
    if line := case.host_line(timing):
        yield line
    if case.torch_reference_ms is not None and case.torch_reference_ms < case.ms:
        yield f"{case.case}: the spec's torch reference is faster still, at {case.torch_reference_ms:.4g} ms"


def _launch(launch: Launch) -> str:
    used = launch.resources
    spills = f", {used.spill_bytes} B of stack" if used.spill_bytes else ""
    grid = "x".join(map(str, launch.grid)).removesuffix("x1").removesuffix("x1")
    return (
        f"{launch.kernel.function}[{grid}]: {used.num_warps} warps, {used.registers} registers{spills}, "
        f"{used.shared_bytes / 1024:.3g} KB shared"
    )


def _findings(console: Console, title: str, findings: Sequence[Finding]) -> None:
    section(console, title, [f"{each.name}: {each.evidence}" for each in findings])
