"""The `teco query` and `teco rebuild-index` commands."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from teco.cli.options import JsonOption, KnowledgeOption, open_store
from teco.cli.output import console, print_json, print_skipped
from teco.records.errors import InputError
from teco.records.text import one_line, printable

if TYPE_CHECKING:
    from teco.knowledge.retrieval.query import Answer


def query(
    gpu: Annotated[str, typer.Argument(help="The GPU to ask about, such as a100-sxm4-80gb.")],
    tags: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="What the kernel is like: attention,softmax.")
    ] = None,
    triton: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Discount evidence from other releases. Default: the last run's."),
    ] = None,
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Include GPUs of other architectures, discounted.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="How many results to show.")] = 10,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank the patterns and lessons that apply to a GPU.

    Example: teco query a100 --tags attention,softmax
    """
    from teco.knowledge.names import release

    if triton is not None and "." not in release(triton):
        raise InputError(f"--triton takes a version such as 3.6, not '{one_line(triton, 40)}'.")
    store = open_store(knowledge)
    wanted = [tag for group in tags or () for tag in group.split(",")]
    answer = store.query(gpu, wanted, triton_version=triton, all_gpus=all_gpus, limit=limit)
    print_skipped(answer.problems)
    if as_json:
        print_json(answer)
        for note in answer.notes:
            print(printable(note), file=sys.stderr)
    else:
        _show(answer, str(store.path))


def rebuild_index(knowledge: KnowledgeOption = None, as_json: JsonOption = False) -> None:
    """Rebuild the knowledge store's index from its files.

    The statistics of its patterns are brought up to date too.

    Example: teco rebuild-index --knowledge knowledge
    """
    store = open_store(knowledge)
    contents = store.rebuild_index()
    print_skipped(contents.problems)
    if as_json:
        print_json(contents)
        return
    console().print(
        f"Indexed {one_line(str(store.path), 4096)}. Runs: {contents.runs}, patterns: {contents.patterns}, "
        f"lessons: {contents.lessons}, hypotheses: {contents.hypotheses}, skipped: {len(contents.problems)}.",
        soft_wrap=True,
    )


def _show(answer: "Answer", store: str) -> None:
    from rich.padding import Padding

    out = console()
    tags = f", tags {', '.join(answer.tags)}" if answer.tags else ""
    out.print(one_line(f"{answer.gpu}{tags}, in {store}", 4096), style="bold", soft_wrap=True)
    for result in answer.results:
        factors = ", ".join(f"{name} {value:.2f}" for name, value in vars(result.factors).items())
        out.print(f"\n{result.score:.3f}  {one_line(result.path)}  [{result.basis}]", style="bold", soft_wrap=True)
        for line in (
            one_line(result.text),
            one_line(f"Why: {'; '.join(result.why)}", 600),
            f"Score: {factors}",
        ):
            out.print(Padding(line, (0, 0, 0, 7), expand=False))
    if not answer.results:
        out.print("\nNo patterns or lessons apply.")
    if answer.starter:
        out.print("\nStarter ideas, untested on this GPU:", style="bold")
    for idea in answer.starter:
        out.print(f"  {idea.family}: {idea.text.partition('. ')[0]}.", soft_wrap=True)
    if answer.notes:
        out.print(printable("\n" + "\n".join(answer.notes)), soft_wrap=True)
