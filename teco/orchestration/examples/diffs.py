"""The essential lines of a change: without the spec, tests, imports, comments or long runs of removed code."""

import ast
import difflib
import itertools
from collections.abc import Iterator

from teco.agents.prompting import excerpt_for
from teco.records.text import visible
from teco.records.workload import Workload
from teco.source.parsing import parse

MOST_LINES = 120
_LONGEST_LINE = 200
_MOST_REMOVED = 8  # in a row


def essential_diff(workload: Workload, before: str, after: str) -> str:
    changes = [*difflib.unified_diff(_code(workload, before), _code(workload, after), n=1, lineterm="")][2:]
    lines = [visible(line)[:_LONGEST_LINE] for line in _shortened(changes)]
    rest = [f"@@ {len(lines) - MOST_LINES} more lines @@"] * (len(lines) > MOST_LINES)
    return "\n".join(lines[:MOST_LINES] + rest)


def changes_only_numbers(workload: Workload, before: str, after: str) -> bool:
    """But for launch options, which are numbers too."""

    def without_numbers(source: str) -> list[str]:
        nodes = ast.walk(parse(excerpt_for(workload, source).text))
        options = ("num_warps", "num_stages")
        words = (
            node for node in nodes if not isinstance(node, ast.Constant) and getattr(node, "arg", "") not in options
        )
        return [f"{type(node).__name__} {getattr(node, 'id', '')} {getattr(node, 'attr', '')}" for node in words]

    try:
        return without_numbers(before) == without_numbers(after)
    except SyntaxError:  # in an edited journal, which a report may still read
        return False


def _code(workload: Workload, source: str) -> list[str]:
    lines = (line.rstrip() for line in excerpt_for(workload, source).text.split("\n"))
    return [line for line in lines if line and not line.lstrip().startswith(("#", "import "))]


def _shortened(changes: list[str]) -> Iterator[str]:
    for mark, group in itertools.groupby(changes, key=lambda line: line[0]):
        lines = list(group)
        if mark == "@":
            yield "@@"
        elif mark == "-" and len(lines) > _MOST_REMOVED:
            yield from lines[: _MOST_REMOVED - 1]
            yield f"-... and {len(lines) - _MOST_REMOVED + 1} more lines"
        else:
            yield from lines
