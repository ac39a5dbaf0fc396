"""The `teco capture` and `teco inductor` commands, which take workloads from real programs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from teco.cli.options import GpuOption, JsonOption, PythonOption
from teco.cli.output import VERDICT_EXIT_CODES, console, print_result
from teco.records.text import printable

if TYPE_CHECKING:
    from teco.records.results.capture import GeneratedWorkload

ForceOption = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]


def capture(
    function: Annotated[str, typer.Argument(help="pkg.module:function, file.py:function or module:Class.apply.")],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program that calls it.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The spec. Default: NAME_spec.py beside the kernel file."),
    ] = None,
    force: ForceOption = False,
    max_calls: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop the command once it has made this many calls.")
    ] = None,
    max_cases: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Keep the most frequent calls.")] = 6,
    gpu: GpuOption = None,
    python: PythonOption = None,
    as_json: JsonOption = False,
) -> None:
    """Record a program's calls to a function as a spec.

    Without a GPU, the program runs on the virtual one.

    Exit codes: 0 the original passes with the spec, 1 it fails, 2 bad input, 3 it cannot be checked here.

    Example: teco capture mymodel.ops:rms_norm --max-calls 500 -- python train.py
    """
    from teco.commands import capture as capturing

    settings = capturing.CaptureSettings(output, force, max_calls, max_cases, gpu, python, quiet=as_json)
    _show(capturing.capture(function, command, settings, _status), as_json)


def inductor(
    path: Annotated[Path, typer.Argument(help="An output_code.py, a TORCH_TRACE log, or a folder that holds some.")],
    kernel: Annotated[str | None, typer.Argument(help="A number from the list, or a name or part of one.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The kernel file. Default: the kernel's name, here."),
    ] = None,
    force: ForceOption = False,
    gpu: GpuOption = None,
    python: PythonOption = None,
    as_json: JsonOption = False,
) -> None:
    """List torch.compile's kernels, or extract one.

    With KERNEL, it writes a kernel file and its spec, for `teco optimize`.

    Example: teco inductor output_code.py 3
    """
    from teco.commands import inductor as compiled
    from teco.report.generated import show_kernels

    if kernel is None:
        print_result(compiled.list_kernels(path), show_kernels, as_json=as_json)
    else:
        _show(compiled.extract(path, kernel, output, force=force, gpu=gpu, python=python, on_status=_status), as_json)


def _status(text: str) -> None:
    """Plain lines: a live display would take the terminal from the user's command."""
    console(stderr=True).print(f"teco: {printable(text)}", soft_wrap=True)


def _show(result: "GeneratedWorkload", as_json: bool) -> NoReturn:
    from teco.report.generated import show_generated

    print_result(result, show_generated, as_json=as_json)
    raise typer.Exit(2 if result.unfilled else VERDICT_EXIT_CODES[result.verdict])
