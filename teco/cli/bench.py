"""`teco bench`."""

import dataclasses
import shlex
import signal
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from teco.cli import options, search_options
from teco.cli.options import setting
from teco.cli.output import console, print_json
from teco.records.errors import InputError, Interrupted
from teco.records.text import printable


def bench(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH...", help="Kernel files, and folders of them. x_spec.py is the spec of x.py."),
    ] = None,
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
    cluster: search_options.Cluster = None,
    jobs: Annotated[
        int | None, setting("JOBS", "Files at a time. Default: enough for all cores and GPUs.", min=1, max=256)
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Go on with the bench in this folder, with its files and flags.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the files that failed again.")] = False,
    out: Annotated[
        Path | None,
        setting(
            "OUT", "Where results go. What is finished there is kept. Default: teco-out/bench-TIME.", metavar="DIR"
        ),
    ] = None,
    knowledge: options.KnowledgeOption = None,
    verbose: options.VerboseOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Optimise a whole folder of kernels.

    They share one store. The result is the geometric mean, with failures as 1.0.

    Exit codes: 0 done, also if some files failed; 1 all failed; 2 bad input; 130 interrupted.

    Example: teco bench examples --trials 4 --out teco-out/examples
    """
    from teco.commands.bench.suite import Bench
    from teco.evaluation.runner.cluster import open_pool
    from teco.knowledge.location import locate_store
    from teco.knowledge.store import KnowledgeStore
    from teco.orchestration.run import DEFAULT_OUT, WITHHELD
    from teco.records.results.bench import read_bench
    from teco.records.run.journal import RunSettings, given_settings
    from teco.report.bench import show_bench
    from teco.report.bench_progress import BenchProgress

    changes = given_settings(locals())
    settings = RunSettings(**changes)
    if resume:
        earlier = read_bench(resume)
        settings, out = dataclasses.replace(earlier.settings, **changes), Path(earlier.folder)
        paths, knowledge = paths or [*map(Path, earlier.paths)], knowledge or Path(earlier.knowledge)
    if settings.base_url == WITHHELD:  # the default would send the kernels to another provider
        raise InputError("that bench's --base-url held credentials, so it was not kept; give it again")
    if not paths:
        raise InputError("name kernel files or folders, or a bench with --resume")
    folder = out or DEFAULT_OUT / f"bench-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    store = KnowledgeStore(locate_store(knowledge))
    with (
        open_pool(settings.python, cluster) as pool,
        BenchProgress(console(stderr=True), verbose=verbose, on_stop=_leave_on_next_interrupt) as progress,
    ):
        result = Bench(paths, settings, folder, store, pool, progress).run(jobs=jobs, retry_failed=retry_failed)
    print_json(result) if as_json else show_bench(console(), result)
    if result.pending:
        advice = f"teco: interrupted. To go on: teco bench --resume {shlex.quote(result.folder)}"
        console(stderr=True).print(printable(advice), soft_wrap=True)
        raise typer.Exit(Interrupted.exit_code)
    raise typer.Exit(int(result.failed == len(result.entries)))


def _leave_on_next_interrupt() -> None:
    """Python would wait for its threads. Being killed loses nothing that is in a journal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
