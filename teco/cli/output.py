"""Where a command's output goes: the terminal, or JSON on stdout."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from teco.records.text import printable

if TYPE_CHECKING:
    from rich.console import Console

VERDICT_EXIT_CODES = {"pass": 0, "fail": 1, "unchecked": 3}
_Result = TypeVar("_Result")


def console(*, stderr: bool = False) -> "Console":
    """Markup and emoji codes are off, because much of what is printed comes from users and models."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(record: Any) -> None:
    from teco.records.results import strict_json

    print(json.dumps(strict_json(record), indent=2))


def print_result(result: _Result, show: Callable[["Console", _Result], None], *, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        show(console(), result)


def print_skipped(store_files: Iterable[object]) -> None:
    for file in store_files:
        print(printable(f"Skipped {file}"), file=sys.stderr)
