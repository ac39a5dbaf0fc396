"""The `teco notebook` command."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from teco.cli.options import KnowledgeOption
from teco.records.errors import InputError


def notebook(
    edit: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Open your own copy in marimo's editor. It is made if it does not exist."),
    ] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, metavar="N", help="Default: a free one.")] = None,
    headless: Annotated[bool, typer.Option("--headless", help="Print the address, and open no browser.")] = False,
    knowledge: KnowledgeOption = None,
) -> None:
    """Explore the knowledge store in a marimo notebook.

    It shows runs, patterns, lessons and the learning curve, and is served to this machine only.

    \b
    Example:
      teco notebook --knowledge knowledge
    """
    from teco.knowledge.location import locate_store
    from teco.notebook import NOTEBOOK
    from teco.workload.saving import save

    if importlib.util.find_spec("marimo") is None:
        raise InputError("the notebook needs marimo: `pip install marimo`, or install TECO with its `notebook` extra")
    environment = {**os.environ, "TECO_KNOWLEDGE": str(locate_store(knowledge)), "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    if edit and edit.suffix != ".py":
        raise InputError(f"--edit takes a file that ends in .py, not {edit}")
    if edit and not edit.exists():
        save(edit, NOTEBOOK.read_bytes())
    action = ["edit", str(edit.absolute())] if edit else ["run", str(NOTEBOOK), "--token"]
    flags = ["--headless"] * headless + (["--port", str(port)] if port else [])
    os.execve(sys.executable, [sys.executable, "-m", "marimo", *action, *flags], environment)
