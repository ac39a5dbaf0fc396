"""The typer application: registers the commands, and turns errors into one message and an exit code."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer

from teco import __version__
from teco.cli import bench, capture, check_and_profile, knowledge, learning, mcp_and_doctor, notebook, optimize, report
from teco.cli.config import project_defaults
from teco.cli.options import TakesCommand
from teco.records.errors import Interrupted, TecoError
from teco.records.text import printable
from teco.workload.recorded import processes

_COMMANDS: dict[str, Callable[..., None]] = {
    "optimize": optimize.optimize,
    "check": check_and_profile.check,
    "profile": check_and_profile.profile,
    "confirm": optimize.confirm,
    "report": report.report,
    "runs": report.runs,
    "bench": bench.bench,
    "capture": capture.capture,
    "inductor": capture.inductor,
    "query": knowledge.query,
    "rebuild-index": knowledge.rebuild_index,
    "reflect": learning.reflect,
    "learn": learning.learn,
    "experiment": learning.experiment,
    "notebook": notebook.notebook,
    "mcp": mcp_and_doctor.mcp,
    "doctor": mcp_and_doctor.doctor,
}
_NOT_SETTINGS = {"file", "resume", "replay", "as_json", "target", "apply", "paths", "retry_failed", "command", "like"}
_CLASSES = dict.fromkeys(["optimize", "check", "profile"], TakesCommand)
# Where a flag has a setting's name but another meaning.
_OTHER_MEANINGS = {"query": {"gpu"}, "capture": {"out"}, "inductor": {"out"}, "report": {"out"}}
_HELP = ["-h", "--help"]


def _with_flags_expanded(command: Callable[..., None]) -> Callable[..., None]:
    """typer makes one flag per parameter, so a parameter that is a dataclass of flags is replaced by its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    parameters: list[inspect.Parameter] = []
    for name, parameter in own.items():
        parameters += inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        try:
            command(**values)
        except KeyboardInterrupt:  # typer would exit without a word, or any JSON
            raise Interrupted("interrupted") from None
        finally:
            sys.stdout.flush()  # so that a full disk is an error of the command

    vars(expanded)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    return expanded


# Plain help, as the boxed kind cuts long flags short.
app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": _HELP},
)
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=_CLASSES.get(_name))(_with_flags_expanded(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"teco {__version__}")
        raise typer.Exit


@app.callback()
def _teco(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """TECO makes a Triton kernel faster, checks that it is still correct, and remembers what worked."""
    configurable = _with_flags_expanded(optimize.optimize), _with_flags_expanded(bench.bench)
    settings = {name for command in configurable for name in inspect.signature(command).parameters}
    defaults = project_defaults(settings - _NOT_SETTINGS)
    context.default_map = {
        command: {name: value for name, value in defaults.items() if name not in _OTHER_MEANINGS.get(command, ())}
        for command in _COMMANDS
    }


def main() -> None:
    match sys.argv[1:]:
        case [name, flag] if name in _COMMANDS and flag in _HELP:
            _show_help(name)
    _on_ctrl_c(_interrupt)
    try:
        app()
    except SystemExit as leaving:
        # typer has printed a usage error. Its versions keep that class in different places, but all have this method.
        if describe := getattr(leaving.__context__, "format_message", None):
            _write(1, _error_json(describe(), 2))
        raise
    except TecoError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    finally:
        _on_ctrl_c(lambda *_: processes.leave())  # Python may yet wait for threads


def _on_ctrl_c(handler: Callable[..., None]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as in a shell's background job
        signal.signal(signal.SIGINT, handler)


def _interrupt(*_: object) -> NoReturn:
    """The first Ctrl-C is the command's to handle."""
    _on_ctrl_c(_leave_at_once)
    raise KeyboardInterrupt


def _leave_at_once(*_: object) -> NoReturn:
    """Unwinding would wait for threads and jobs. Nothing is lost that is in a journal."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    message = "interrupted. A search that had begun can go on with --resume"
    show_cursor = "\x1b[?25h\n" * os.isatty(2)  # a live display hides it
    _write(2, f"{show_cursor}teco: {message}\n")
    _write(1, _error_json(message, Interrupted.exit_code))
    processes.leave()


def _show_help(name: str) -> NoReturn:
    """Builds only this command. With them all, typer loads pydantic and takes twice as long."""
    command = _with_flags_expanded(_COMMANDS[name])
    alone = typer.Typer(add_completion=False, rich_markup_mode=None)
    alone.command(cls=_CLASSES.get(name), context_settings={"help_option_names": _HELP})(command)
    sys.exit(alone(["--help"], prog_name=f"teco {name}"))


def _fail(message: str, exit_code: int) -> NoReturn:
    print(f"teco: {printable(message)}", file=sys.stderr)
    _write(1, _error_json(message, exit_code))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # on a full disk, Python would fail to flush it again
    sys.exit(exit_code)


def _error_json(message: str, exit_code: int) -> str:
    """Empty without --json."""
    wanted = "--json" in itertools.takewhile(lambda word: word != "--", sys.argv)
    return json.dumps({"error": printable(message), "exit_code": exit_code}) + "\n" if wanted else ""


def _write(descriptor: int, text: str) -> None:
    """Unbuffered, since a signal may arrive in the middle of a print."""
    with contextlib.suppress(OSError):
        os.write(descriptor, text.encode())
