"""`teco check` and `teco profile`."""

from pathlib import Path
from typing import Annotated

import typer

from teco.cli.options import (
    CommandOption,
    GpuOption,
    JsonOption,
    KnowledgeOption,
    LowerPrecisionOption,
    PythonOption,
    SpecOption,
    TargetOption,
)
from teco.cli.output import console, print_json
from teco.records.errors import InputError

_EXIT_CODES = {"pass": 0, "fail": 1, "unchecked": 3}


def check(
    file: Annotated[Path, typer.Argument(help="The kernel file. The workload always comes from it.")],
    candidate: Annotated[Path | None, typer.Argument(help="A rewrite of FILE, with the same function.")] = None,
    spec: SpecOption = None,
    gpu: GpuOption = None,
    python: PythonOption = None,
    allow_lower_precision: LowerPrecisionOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
    target: TargetOption = None,
    command: CommandOption = None,
) -> None:
    """Check a kernel, or a rewrite of it.

    Says what TECO sees in FILE and whether it is sound, or whether CANDIDATE may replace it.
    After `--`, give a test or benchmark command whose calls into FILE are the workload.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 no values could be compared here.

    Example: teco check examples/softmax.py my_softmax.py
    """
    from teco.commands import check_and_profile
    from teco.evaluation.opening import EvaluatorSetup
    from teco.report.progress import Progress
    from teco.report.terminal import show_check

    lower, spec = bool(allow_lower_precision), None if command else spec
    setup = EvaluatorSetup(
        file, spec, gpu, python, allow_lower_precision=lower, target=target, command=tuple(command or ())
    )
    with Progress(console(stderr=True)) as progress:
        result = check_and_profile.check(setup, candidate, progress.status)
    print_json(result) if as_json else show_check(console(), result)
    raise typer.Exit(_EXIT_CODES[result.verdict])


def profile(
    file: Annotated[Path | None, typer.Argument(help="The kernel file.")] = None,
    ncu_report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Diagnose this .ncu-rep, or its raw CSV export, instead.")
    ] = None,
    keep_reports: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep ncu's reports here.")] = None,
    spec: SpecOption = None,
    gpu: GpuOption = None,
    python: PythonOption = None,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
    target: TargetOption = None,
    command: CommandOption = None,
) -> None:
    """Time each case, and say why the kernel is slow.

    After `--`, give a test or benchmark command whose calls into FILE are the workload.

    Example: teco profile examples/attention.py --gpu h100
    """
    from teco.commands import check_and_profile
    from teco.evaluation.opening import EvaluatorSetup
    from teco.report.progress import Progress
    from teco.report.terminal import show_profile

    if ncu_report:
        result = check_and_profile.profile_from_report(ncu_report)
    elif file:
        setup = EvaluatorSetup(
            file, None if command else spec, gpu, python, target=target, command=tuple(command or ())
        )
        with Progress(console(stderr=True)) as progress:
            result = check_and_profile.profile(setup, keep_reports, progress.status)
    else:
        raise InputError("name a kernel file, or a report with --ncu-report")
    print_json(result) if as_json else show_profile(console(), result)
