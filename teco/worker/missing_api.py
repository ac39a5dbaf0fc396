"""Recognises the errors of code that was written for another version of Triton."""

import ast
import linecache
import re
import traceback
from collections.abc import Iterator

from teco.worker.loading import is_user_file

# The compiler keeps only the text of an error in a kernel, with its quotes escaped or not.
_NO_MODULE = re.compile(r"No module named '(triton\.[\w.]+)'")
_NO_EXPORT = re.compile(r"cannot import name '(\w+)' from '(triton(?:\.\w+)*)'")
_NO_ATTRIBUTE = re.compile(r"module \\?'(triton(?:\.\w+)*)\\?' has no attribute \\?'(\w+)")
_NO_KEYWORD = re.compile(r"got an unexpected keyword argument \\?'(\w+)")
_REMOVED = "have been removed"  # Triton 3.9 keeps the functions of block pointers, to say so
_TRITON_NAME = re.compile(r"(tl|triton|libdevice)(\.\w+)+")


def missing_api(error: BaseException) -> str:
    """The name or keyword that the user's code needs and this Triton lacks, or "" for any other error."""
    # Down to the innermost error that still knows its place in the source.
    while (cause := error.__cause__) is not None and (hasattr(cause, "node") or not hasattr(error, "node")):
        error = cause
    frames = traceback.extract_tb(error.__traceback__)
    node = getattr(error, "node", None)  # a CompilationError's
    # Triton 3.1 meets a kernel's names first when it visits them for the cache's key.
    if node is None and not any(is_user_file(at.filename) or at.name == "visit_Attribute" for at in frames[-1:]):
        return ""
    text = str(error if node is None else getattr(error, "error_message", None) or error.__cause__)
    if found := _NO_MODULE.search(text):
        return _with_tl_prefix(found[1])
    if found := _NO_EXPORT.search(text):
        return _with_tl_prefix(f"{found[2]}.{found[1]}")
    if found := _NO_ATTRIBUTE.search(text):
        return _with_tl_prefix(f"{found[1]}.{found[2]}")
    if _REMOVED in text and isinstance(node, ast.Call):
        return _with_tl_prefix(ast.unparse(node.func))
    if found := _NO_KEYWORD.search(text):
        for call in _calls_at(frames[-1]) if node is None else ast.walk(node):
            if isinstance(call, ast.Call) and any(keyword.arg == found[1] for keyword in call.keywords):
                function = _with_tl_prefix(ast.unparse(call.func))
                return f"{function}({found[1]}=)" if _TRITON_NAME.fullmatch(function) else ""
    return ""


def _calls_at(frame: traceback.FrameSummary) -> Iterator[ast.Call]:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.lineno <= (frame.lineno or 0) <= (node.end_lineno or 0):
            yield node


def _with_tl_prefix(name: str) -> str:
    return re.sub(r"^triton\.language\.", "tl.", name)
