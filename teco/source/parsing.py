"""The one place where the parent parses Python."""

import ast
import contextlib
import sys
import threading
from collections.abc import Iterable

MAX_DEPTH = 1_000  # each `elif`, and each term of a sum, is one level
_FRAMES_PER_LEVEL = 12  # the most that a walk over the tree takes; libcst's are the deepest
_SPARE_FRAMES = 700
_RETRIES = 10
_lock = threading.RLock()


class NestingError(SyntaxError):
    def __init__(self, line: int | None = None) -> None:
        limit = f"its code nests more than {MAX_DEPTH:,} levels deep, counting each `elif` as one"
        super().__init__(f"{limit}; put the cases in a table", (None, line, None, None))


def parse(source: str) -> ast.Module:
    """Whatever walks the tree afterwards may recurse, so Python's limit on that is raised to suit its depth."""
    with _lock:
        try:
            tree = _parse(source.removeprefix("\ufeff"))
        except (RecursionError, MemoryError):  # how Python's own parser says so
            raise NestingError() from None
        level: list[ast.AST] = [tree]
        depth = 0
        while level := [child for node in level for child in ast.iter_child_nodes(node)]:
            if (depth := depth + 1) > MAX_DEPTH:
                raise NestingError(next((node.lineno for node in level if isinstance(node, ast.stmt | ast.expr)), None))
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _SPARE_FRAMES + _FRAMES_PER_LEVEL * depth))
        return tree


def _parse(source: str) -> ast.Module:
    """Early releases of Python 3.11 and 3.12 can fail a parse that overlaps another thread's, or a library's."""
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
