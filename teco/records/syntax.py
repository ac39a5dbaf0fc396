"""The one place where the parent parses Python."""

import ast
import contextlib
import threading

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
