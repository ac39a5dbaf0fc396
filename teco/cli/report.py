"""The `teco report` and `teco runs` commands."""

from pathlib import Path
from typing import Annotated

import typer

from teco.cli.options import JsonOption, KnowledgeOption, open_store, run_ids
from teco.cli.output import print_json, print_result, print_skipped
from teco.records.text import printable


def report(
    run: Annotated[
        str,
        typer.Argument(
            metavar="[RUN]", help="A run's id, journal or folder, or a bench's folder.", autocompletion=run_ids
        ),
    ] = "latest",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="FILE.html or FILE.md. Default: report.html beside the journal.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="A summary for a pull request, printed unless --out is given.")
    ] = False,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write an HTML report or PR summary of a run or bench.

    \b
    Example:
      teco report latest --out report.html
      teco report latest --markdown | gh pr comment --body-file -
    """
    from teco.commands.report import write_report

    result = write_report(run, open_store(knowledge), out, markdown=markdown)
    if as_json:
        print_json(result)
    elif result.text is not None:
        print(result.text, end="")
    else:
        print(printable(f"Wrote {result.path}"))


def runs(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many runs to show.")] = 20,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """List past runs, the newest first.

    Wherever a command takes a run, `latest` names the last.

    \b
    Example:
      teco runs --limit 5
    """
    from teco.commands.report import list_runs
    from teco.report.runs import show_runs

    store = open_store(knowledge)
    listed = list_runs(store, limit)
    print_skipped(store.problems())
    print_result(listed, show_runs, as_json=as_json)
