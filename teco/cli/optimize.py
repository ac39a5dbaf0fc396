"""`teco optimize` and `teco confirm`."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teco.cli import options, search_options
from teco.cli.output import console, print_json
from teco.records.errors import InputError

if TYPE_CHECKING:
    from teco.orchestration.optimize import Services
    from teco.records.results import OptimizeResult


def optimize(
    file: Annotated[Path | None, typer.Argument(help="The kernel file, or an installed module's name.")] = None,
    spec: options.SpecOption = None,
    gpu: options.GpuOption = None,
    python: options.PythonOption = None,
    allow_lower_precision: options.LowerPrecisionOption = None,
    model: options.ModelOption = None,
    base_url: options.BaseUrlOption = None,
    price: options.PriceOption = None,
    timeout: options.TimeoutOption = None,
    reply_tokens: options.ReplyTokensOption = None,
    iterations: search_options.Iterations = None,
    beam: search_options.Beam = None,
    trials: search_options.Trials = None,
    max_cost: search_options.MaxCost = None,
    max_tokens: search_options.MaxTokens = None,
    max_minutes: search_options.MaxMinutes = None,
    seed: search_options.Seed = None,
    recall: search_options.Recall = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Go on with a run. No paid call is repeated.", autocompletion=options.run_ids),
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

    Example: teco optimize examples/softmax.py --model gpt-5 --max-cost 0.50
    """
    from teco.orchestration import optimize as runs
    from teco.orchestration.entry_points import with_every_entry
    from teco.orchestration.finishing.file_change import apply_result
    from teco.records.run.journal import RunSettings, given_settings

    converted = dict(
        spec=str(spec.resolve()) if spec and not command else None,
        targets=tuple(target) if target else None,
        command=tuple(command) if command else None,
    )
    changes = given_settings(locals() | converted)

    def run(around: "Services") -> "OptimizeResult":
        whole = around if replay else dataclasses.replace(with_every_entry(around), may_write_spec=True)
        if resume:
            result = runs.resume(resume, lambda settings: dataclasses.replace(settings, **changes), whole, file=file)
        elif file:
            result = runs.optimize(file, RunSettings(**changes), whole, out=out, replay=replay)
        else:
            raise InputError("name a kernel file, or a run with --resume")
        return apply_result(result) if apply else result

    _run_and_show(run, knowledge, python, cluster, verbose=verbose, as_json=as_json)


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

    Verifies and times its shortlist, and emits again.

    Example: teco confirm latest
    """
    from teco.orchestration import optimize as runs

    _run_and_show(
        lambda around: runs.confirm(run, around, file=file, spec=spec, gpu=gpu, python=python, out=out),
        knowledge,
        python,
        cluster,
        verbose=verbose,
        as_json=as_json,
    )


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
    from teco.knowledge.location import locate_store
    from teco.knowledge.store import KnowledgeStore
    from teco.orchestration.optimize import Services
    from teco.report.progress import Progress
    from teco.report.terminal import show_optimization

    store = KnowledgeStore(locate_store(knowledge))
    with (
        open_pool(python, cluster) if cluster else contextlib.nullcontext() as pool,
        Progress(console(stderr=True), verbose=verbose) as progress,
    ):
        result = run(Services(store, progress, pool))
    print_json(result) if as_json else show_optimization(console(), result)
