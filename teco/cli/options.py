"""Options that several commands share. A flag beats a TECO_* variable, which beats [tool.teco]."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from teco.records.errors import InputError, TecoError


def gpu_names(incomplete: str) -> list[str]:
    from teco.hardware.gpus import GPUS

    return [name for name in GPUS if name.startswith(incomplete.lower())]


def run_ids(incomplete: str) -> list[str]:
    from teco.knowledge.location import locate_store
    from teco.knowledge.store import KnowledgeStore

    try:
        names = ["latest", *(run.run_id for run in KnowledgeStore(locate_store(None)).runs(30))]
    except TecoError:
        return []
    return [name for name in names if name.startswith(incomplete)]


class TakesCommand(TyperCommand):
    """A command whose `FILE` may be followed by `-- COMMAND...`. Those words go to its hidden `--command` option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            own, words = args[: args.index("--")], args[args.index("--") + 1 :]
            given = self.make_parser(ctx).parse_args(list(own))[0]
            if isinstance(given.get("file"), str):  # or else `--` only ends the options
                if not words or "spec" in given:
                    raise InputError("give the workload either with --spec, or as a command after `--`")
                args = [*own, *(f"--command={word}" for word in words)]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


CommandOption = Annotated[list[str] | None, typer.Option("--command", hidden=True)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document; all else goes to stderr.")]
KnowledgeOption = Annotated[
    Path | None,
    typer.Option(
        "--knowledge",
        envvar="TECO_KNOWLEDGE",
        metavar="DIR",
        help="The store. Default: ./knowledge if it is one, else your data folder.",
    ),
]
SpecOption = Annotated[
    Path | None,
    typer.Option(envvar="TECO_SPEC", metavar="FILE", help="A file that defines `target`, `cases` and `inputs`."),
]
TargetOption = Annotated[str | None, typer.Option(metavar="NAME", help="The entry point, if the file has several.")]
GpuOption = Annotated[
    str | None,
    typer.Option(
        envvar="TECO_GPU",
        metavar="NAME",
        help="Such as h100 or rtx-4090. Default: the installed GPU, else a100-sxm4-80gb. Any other is virtual.",
        autocompletion=gpu_names,
    ),
]
PythonOption = Annotated[
    str | None,
    typer.Option(envvar="TECO_PYTHON", metavar="EXE", help="Run kernels in this Python, with its torch and Triton."),
]
LowerPrecisionOption = Annotated[
    bool | None,
    typer.Option(
        "--allow-lower-precision/--keep-precision",
        envvar="TECO_ALLOW_LOWER_PRECISION",
        help="Accept narrower casts, accumulators and dots than the original's.",
    ),
]
OutOption = Annotated[
    Path | None, typer.Option(envvar="TECO_OUT", metavar="DIR", help="Where results go. Default: teco-out/RUN_ID.")
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", envvar="TECO_VERBOSE", help="Show the agent's steps and every trial.")
]


def setting(variable: str, help: str, **details: Any) -> Any:
    return typer.Option(envvar=f"TECO_{variable}", help=help, show_default=False, **details)


ModelOption = Annotated[str | None, setting("MODEL", "Without one, only built-in rules are used.", metavar="NAME")]
BaseUrlOption = Annotated[
    str | None,
    setting("BASE_URL", "Any OpenAI-compatible endpoint. The key is OPENAI_API_KEY.", metavar="URL"),
]
PriceOption = Annotated[
    str | None,
    setting("PRICE", "Dollars per million tokens, if TECO does not know them.", metavar="IN,OUT"),
]
TimeoutOption = Annotated[float | None, setting("TIMEOUT", "Seconds for one call. Default: 300.", min=1)]
ReplyTokensOption = Annotated[
    int | None, setting("REPLY_TOKENS", "Longest reply, reasoning included. Default: 16384.", min=16)
]
