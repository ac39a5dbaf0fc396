"""The `teco query` and `teco rebuild-index` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teco.cli.options import JsonOption, KnowledgeOption, PythonOption, SpecOption, TargetOption, open_store
from teco.cli.output import console, print_json, print_skipped
from teco.records.errors import InputError
from teco.records.text import one_line, printable

if TYPE_CHECKING:
    from rich.console import Console

    from teco.knowledge.examples import ExampleSheet
    from teco.knowledge.retrieval.query import Answer


def query(
    gpu: Annotated[str, typer.Argument(help="The GPU to ask about, such as a100-sxm4-80gb.")],
    tags: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="What the kernel is like: paged,decode.")
    ] = None,
    triton: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Discount evidence from other releases. Default: the last run's."),
    ] = None,
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Include GPUs of other architectures, discounted.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="How many examples to show, and how many other results.")] = 10,
    knowledge: KnowledgeOption = None,
    as_json: JsonOption = False,
    like: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this kernel file, and show only what fits it.")
    ] = None,
    spec: SpecOption = None,
    target: TargetOption = None,
    python: PythonOption = None,
) -> None:
    """Show the worked examples, patterns and lessons that apply to a GPU.

    Example: teco query a100 --tags paged,decode
    """
    from teco.knowledge.names import release

    if triton is not None and "." not in release(triton):
        raise InputError(f"--triton takes a version such as 3.6, not '{one_line(triton, 40)}'.")
    if target and not like:
        raise InputError("--target names an entry point of the file that --like gives.")
    store = open_store(knowledge)
    wanted = [tag for group in tags or () for tag in group.split(",")]
    if like:
        from teco.commands.check_and_profile import setup_from_flags
        from teco.commands.query import query_like
        from teco.report.progress import Progress

        setup = setup_from_flags(like, spec, (), target, gpu, python)
        with Progress(console(stderr=True)) as progress:
            answer = query_like(store, setup, wanted, triton, all_gpus, limit, progress.status)
    else:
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
    if answer.kernel_has:
        out.print(f"The kernel has {'; '.join(answer.kernel_has)}.")
    for example in answer.examples:
        _show_example(out, example)
    if not answer.examples:
        out.print("\nNo worked example fits.")
    related = [each for each in answer.results if each.factors.match or not answer.examples]
    for result in related:
        factors = ", ".join(f"{name} {value:.2f}" for name, value in vars(result.factors).items())
        out.print(f"\n{result.score:.3f}  {one_line(result.path)}  [{result.basis}]", style="bold", soft_wrap=True)
        for line in (
            one_line(result.text),
            one_line(f"Why: {'; '.join(result.why)}", 600),
            f"Score: {factors}",
        ):
            out.print(Padding(line, (0, 0, 0, 7), expand=False))
    if not related:
        out.print("\nNo patterns or lessons apply.")
    if ideas := [idea for idea in answer.starter if all(idea.family != each.family for each in answer.examples)]:
        out.print("\nStarter ideas, untested on this GPU:", style="bold")
    for idea in ideas:
        out.print(f"  {idea.family}: {idea.text.partition('. ')[0]}.", soft_wrap=True)
    if answer.notes:
        out.print(printable("\n" + "\n".join(answer.notes)), soft_wrap=True)


def _show_example(out: "Console", example: "ExampleSheet") -> None:
    from rich.padding import Padding

    title = f"{'' if example.won else 'Dead end: '}{example.technique} ({example.family})"
    out.print(f"\n{one_line(title)}, in {example.kernel} on {one_line(example.gpu)}", style="bold", soft_wrap=True)
    lines = [f"Result: {example.result}", f"Change: {example.idea}"]
    lines += [f"When: {'; '.join(example.conditions)}"] * bool(example.conditions)
    for line in lines:
        out.print(Padding(one_line(line, 600), (0, 0, 0, 2), expand=False))
    for shape in example.shapes if example.won else ():
        within_noise = f", not above the margin of {example.margin:.2f}x"
        config = f": {one_line(shape.config_in_words, 300)}" if shape.won else within_noise
        out.print(f"  {shape.gain_in_words:>9}  {one_line(shape.case, 80)}{config}", soft_wrap=True)
    out.print(f"  {'Diff' if example.diff else 'Page'}: {one_line(example.file, 4096)}", soft_wrap=True)
