"""Where a command's words go."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console


def console(*, stderr: bool = False) -> "Console":
    """Markup and emoji codes are off, because much of what is printed comes from users and models."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(record: Any) -> None:
    from teco.records.results import strict_json

    print(json.dumps(strict_json(record), indent=2))
