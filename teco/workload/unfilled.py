"""The FILL_IN placeholder, which marks what the user has to complete in a generated spec."""

import ast
from pathlib import Path

from teco.records.errors import NoWorkloadError
from teco.source.parsing import parse

FILL_IN = "FILL_IN"


def unfilled_lines(source: str) -> list[int]:
    names = (node for node in ast.walk(parse(source)) if isinstance(node, ast.Name))
    return sorted({node.lineno for node in names if node.id == FILL_IN})


def require_filled(spec: Path, source: str) -> None:
    if lines := unfilled_lines(source):
        where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"
        raise NoWorkloadError(f"{spec} is not filled in yet: replace {FILL_IN} on {where}")
