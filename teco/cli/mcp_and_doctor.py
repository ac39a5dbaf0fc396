"""`teco mcp` and `teco doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from teco.cli import options
from teco.cli.output import console, print_json


def mcp(
    gpu: options.GpuOption = None,
    python: options.PythonOption = None,
    allow_lower_precision: options.LowerPrecisionOption = None,
    out: Annotated[
        Path | None, options.setting("OUT", "Where each run's folder goes. Default: teco-out.", metavar="DIR")
    ] = None,
    knowledge: options.KnowledgeOption = None,
) -> None:
    """Be a coding agent's evaluator and memory, over MCP.

    Example: claude mcp add teco -- teco mcp
    """
    from teco.mcp.server import serve
    from teco.records.run.journal import RunSettings

    serve(RunSettings(gpu=gpu, python=python, allow_lower_precision=bool(allow_lower_precision)), knowledge, out)


def doctor(
    python: options.PythonOption = None,
    model: options.ModelOption = None,
    base_url: options.BaseUrlOption = None,
    knowledge: options.KnowledgeOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Try the setup, and give each problem its fix.

    Exit codes: 0 TECO can run, perhaps with warnings; 1 there is a problem.

    Example: teco doctor --model gpt-5
    """
    from teco.commands.doctor import examine_setup
    from teco.report.progress import Progress
    from teco.report.terminal import show_doctor

    with Progress(console(stderr=True)) as progress:
        result = examine_setup(python, model, base_url, knowledge, progress.status)
    print_json(result) if as_json else show_doctor(console(), result)
    raise typer.Exit(int(not result.ok))
