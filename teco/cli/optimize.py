"""The `teco optimize` and `teco confirm` commands."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teco.cli import options, search_options
from teco.cli.output import console, print_result
from teco.records.errors import InputError

if TYPE_CHECKING:
    from teco.orchestration.optimize import Services
    from teco.records.results import OptimizeResult


def optimize(
    file: Annotated[
        Path | None, typer.Argument(help="A Triton or PyTorch file, a benchmark problem, or an installed module.")
    ] = None,
    *,
    spec: options.SpecOption = None,
    flags: search_options.RunFlags,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Resume a run. No model call is repeated.", autocompletion=options.run_ids),
    ] = None,
    replay: Annotated[
        str | None, typer.Option(metavar="RUN", help="Search again with that run's settings and recorded replies.")
    ] = None,
    out: options.OutOption = None,
    knowledge: options.KnowledgeOption = None,
    verbose: options.VerboseOption = False,
    as_json: options.JsonOption = False,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this entry point. Repeat it for more. Default: all.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Also apply the patch to the kernel file.")] = False,
    cluster: search_options.Cluster = None,
    command: options.CommandOption = None,
) -> None:
    """Search for a faster kernel, with the evidence.

    Writes a drop-in module, its patch and its test.
    After `--`, give a test or benchmark command whose calls into FILE are the workload.

    Example: teco optimize examples/softmax.py --model MODEL --max-cost 0.50
    """
    from teco.commands.settings import settings_from_flags
    from teco.orchestration import optimize as runs
    from teco.orchestration.entry_points import with_every_entry

    given = {**vars(flags), "spec": spec, "target": target, "command": command}

    def run(around: "Services") -> "OptimizeResult":
        whole = around if replay else dataclasses.replace(with_every_entry(around), may_write_spec=True)
        whole = dataclasses.replace(whole, applies=apply)
        if resume:
            return runs.resume(resume, lambda earlier: settings_from_flags(given, earlier), whole, file=file)
        if file:
            return runs.optimize(file, settings_from_flags(given), whole, out=out, replay=replay)
        raise InputError("name a kernel file, or a run with --resume")

    _run_and_show(run, knowledge, flags.python, cluster, verbose=verbose, as_json=as_json)


def confirm(
    run: Annotated[
        str, typer.Argument(help="A run's id, `latest`, or its folder or journal.", autocompletion=options.run_ids)
    ],
    file: Annotated[Path | None, typer.Option(help="The kernel file, if it is elsewhere on this machine.")] = None,
    spec: options.SpecOption = None,
    gpu: options.GpuOption = None,
    python: options.PythonOption = None,
    out: options.OutOption = None,
    knowledge: options.KnowledgeOption = None,
    verbose: options.VerboseOption = False,
    as_json: options.JsonOption = False,
    cluster: search_options.Cluster = None,
) -> None:
    """Measure an estimated run on a real GPU.

    Verifies and times its best candidates, and writes the module again.

    Example: teco confirm latest
    """
    from teco.orchestration import optimize as runs

    def measure(services: "Services") -> "OptimizeResult":
        return runs.confirm(run, services, file=file, spec=spec, gpu=gpu, python=python, out=out)

    _run_and_show(measure, knowledge, python, cluster, verbose=verbose, as_json=as_json)


def _run_and_show(
    run: Callable[["Services"], "OptimizeResult"],
    knowledge: Path | None,
    python: str | None,
    cluster: str | None,
    *,
    verbose: bool,
    as_json: bool,
) -> None:
    from teco.evaluation.runner.cluster import open_pool
    from teco.orchestration.optimize import Services
    from teco.report.progress import Progress
    from teco.report.terminal import show_optimization

    store = options.open_store(knowledge)
    with (
        open_pool(python, cluster) if cluster else contextlib.nullcontext() as pool,
        Progress(console(stderr=True), verbose=verbose) as progress,
    ):
        result = run(Services(store, progress, pool))
    print_result(result, show_optimization, as_json=as_json)
