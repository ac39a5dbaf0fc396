"""The one place where the parent parses Python."""

import ast
import contextlib
import threading
from collections.abc import Iterable

_RETRIES = 10
_lock = threading.RLock()


def parse(source: str) -> ast.Module:
    """Early releases of Python 3.11 and 3.12 can fail a parse that overlaps another thread's, or a library's."""
    source = source.removeprefix("\ufeff")
    with _lock:
        for _ in range(_RETRIES):
            with contextlib.suppress(SystemError):
                return ast.parse(source)
        return ast.parse(source)


def is_main_block(node: ast.stmt) -> bool:
    test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    return "__name__" in test and "__main__" in test and "!=" not in test


def first_line(node: ast.stmt) -> int:
    """Its decorators included."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def by_line(body: Iterable[ast.stmt]) -> list[list[ast.stmt]]:
    """Statements that share a line can only be kept or cut together."""
    groups: list[list[ast.stmt]] = []
    for node in body:
        if groups and groups[-1][-1].end_lineno == node.lineno:
            groups[-1].append(node)
        else:
            groups.append([node])
    return groups


def with_newlines(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
