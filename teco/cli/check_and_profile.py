"""The `teco check` and `teco profile` commands."""

from pathlib import Path
from typing import Annotated

import typer

from teco.cli import options
from teco.cli.output import VERDICT_EXIT_CODES, console, print_result
from teco.records.errors import InputError


def check(
    file: Annotated[Path, typer.Argument(help="The kernel file. The workload always comes from it.")],
    candidate: Annotated[Path | None, typer.Argument(help="A rewrite of FILE, with the same function.")] = None,
    *,
    spec: options.SpecOption = None,
    flags: options.EvaluationFlags,
    knowledge: options.KnowledgeOption = None,
    as_json: options.JsonOption = False,
    target: options.TargetOption = None,
    command: options.CommandOption = None,
) -> None:
    """Check a kernel, or a rewrite of it.

    Shows FILE's workload and checks it for bugs, such as data races, or says whether CANDIDATE can replace it.
    After `--`, give a test or benchmark command whose calls into FILE are the workload.

    Exit codes: 0 pass, 1 fail, 2 bad input, 3 no values could be compared here.

    Example: teco check examples/softmax.py my_softmax.py
    """
    from teco.commands import check_and_profile
    from teco.report.progress import Progress
    from teco.report.terminal import show_check

    setup = check_and_profile.setup_from_flags(file, spec, command, target, **vars(flags))
    with Progress(console(stderr=True)) as progress:
        result = check_and_profile.check(setup, candidate, progress.status)
    print_result(result, show_check, as_json=as_json)
    raise typer.Exit(VERDICT_EXIT_CODES[result.verdict])


def profile(
    file: Annotated[Path | None, typer.Argument(help="The kernel file.")] = None,
    ncu_report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Diagnose this .ncu-rep, or its raw CSV export, instead.")
    ] = None,
    keep_reports: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep ncu's reports here.")] = None,
    spec: options.SpecOption = None,
    gpu: options.GpuOption = None,
    python: options.PythonOption = None,
    knowledge: options.KnowledgeOption = None,
    as_json: options.JsonOption = False,
    target: options.TargetOption = None,
    command: options.CommandOption = None,
) -> None:
    """Time each case, and say why the kernel is slow.

    After `--`, give a test or benchmark command whose calls into FILE are the workload.

    Example: teco profile examples/attention.py --gpu h100
    """
    from teco.commands import check_and_profile
    from teco.report.progress import Progress
    from teco.report.terminal import show_profile

    if ncu_report:
        result = check_and_profile.profile_from_report(ncu_report)
    elif file:
        setup = check_and_profile.setup_from_flags(file, spec, command, target, gpu, python)
        with Progress(console(stderr=True)) as progress:
            result = check_and_profile.profile(setup, keep_reports, progress.status)
    else:
        raise InputError("name a kernel file, or a report with --ncu-report")
    print_result(result, show_profile, as_json=as_json)
