"""The `teco bench` command."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from teco.cli import options, search_options
from teco.cli.options import setting
from teco.cli.output import console, print_result
from teco.records.errors import InputError, Interrupted
from teco.records.text import printable


def bench(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH...", help="Kernel files, and folders of them. x_spec.py is the spec of x.py."),
    ] = None,
    *,
    flags: search_options.RunFlags,
    max_cost_per_file: Annotated[
        float | None, setting("MAX_COST_PER_FILE", "The most dollars for one file. --max-cost is for them all.", min=0)
    ] = None,
    cluster: search_options.Cluster = None,
    jobs: Annotated[
        int | None, setting("JOBS", "Files at a time. Default: enough for all cores and GPUs.", min=1, max=256)
    ] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Resume the bench in this folder, with its files and flags.")
    ] = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Run the files that failed again.")] = False,
    out: Annotated[
        Path | None,
        setting("OUT", "Where results go. Finished files there are kept. Default: teco-out/bench-TIME.", metavar="DIR"),
    ] = None,
    knowledge: options.KnowledgeOption = None,
    verbose: options.VerboseOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Optimise a whole folder of kernels.

    They share one knowledge store. The result is the geometric mean speedup, with failures as 1.0.

    Exit codes: 0 done, also if some files failed; 1 all failed; 2 bad input; 130 interrupted.

    Example: teco bench examples --trials 4 --out teco-out/examples
    """
    from teco.commands.bench.suite import Bench
    from teco.commands.settings import settings_from_flags
    from teco.evaluation.runner.cluster import open_pool
    from teco.orchestration.opening import DEFAULT_OUT, require_withheld
    from teco.records.results.bench import read_bench
    from teco.report.bench import show_bench
    from teco.report.bench_progress import BenchProgress

    given = {**vars(flags), "max_cost_per_file": max_cost_per_file}
    settings = settings_from_flags(given)
    if resume:
        earlier = read_bench(resume)
        settings, out = settings_from_flags(given, earlier.settings), Path(earlier.folder)
        paths, knowledge = paths or [*map(Path, earlier.paths)], knowledge or Path(earlier.knowledge)
    require_withheld(settings, "bench")
    if not paths:
        raise InputError("name kernel files or folders, or a bench with --resume")
    folder = out or DEFAULT_OUT / f"bench-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    store = options.open_store(knowledge)
    with (
        open_pool(settings.python, cluster) as pool,
        BenchProgress(console(stderr=True), verbose=verbose) as progress,
    ):
        result = Bench(paths, settings, folder, store, pool, progress).run(jobs=jobs, retry_failed=retry_failed)
    print_result(result, show_bench, as_json=as_json)
    if result.pending:
        advice = f"teco: interrupted. To resume: teco bench --resume {shlex.quote(result.folder)}"
        console(stderr=True).print(printable(advice), soft_wrap=True)
        raise typer.Exit(Interrupted.exit_code)
    raise typer.Exit(int(result.failed == len(result.entries)))
