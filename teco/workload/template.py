"""A spec to fill in, from the signature of a file's entry point."""

import ast
from collections.abc import Iterator

from teco.records.text import one_line
from teco.source.outline import Outline
from teco.source.parsing import parse
from teco.workload.unfilled import FILL_IN

_TEMPLATE = """\
# Replace each {mark}. Checks call `inputs` with other sizes too, so derive every shape and index from its parameters.
import torch

target = {target}{others}
cases = [dict(rows={mark}, cols={mark})]  # one dict for each shape to time; name the sizes as you like


def inputs(rows, cols):
    # A tensor is, for example, torch.randn(rows, cols, dtype=torch.float16). With requires_grad=True, the backward
    # pass is checked and timed too. TECO sets the device and the seed.
{body}
"""


def spec_template(source: str, target: str | None = None) -> str:
    outline = Outline(source)
    entries = [name for name in outline.entries() if not name.endswith(".forward")]
    entries = entries or [*outline.entries(), *outline.torch_entries()]
    target = target or _outermost(entries, outline)
    others = ", ".join(name for name in entries if name != target)
    function, by_position = _definition(parse(source).body, target)
    arguments = list(_arguments(function)) if function else [("", FILL_IN, "the arguments")]
    if function and by_position and function.args.args[:1] and function.args.args[0].arg in ("ctx", "context", "_"):
        del arguments[0]
    by_position = by_position or function is None or bool(function.args.posonlyargs or function.args.vararg)
    lines = [
        f"        {'' if by_position else f'{name}='}{value},{f'  # {hint}' if by_position or hint != name else ''}"
        for name, value, hint in arguments
    ]
    body = "\n".join([f"    return {'(' if by_position else 'dict('}", *lines, "    )"])
    return _TEMPLATE.format(mark=FILL_IN, target=target, others=f"  # or {others}" if others else "", body=body)


def _outermost(entries: list[str], outline: Outline) -> str:
    """The public entry point that depends on most of the file, and so likely calls the others."""
    return max(entries, key=lambda name: (name[0] != "_", len(outline.needed_for([name.split(".")[0]]).split())))


def _definition(statements: list[ast.stmt], name: str) -> tuple[ast.FunctionDef | None, bool]:
    """The function that has the signature, and whether it is an autograd function's, which takes no keywords."""
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node, False
        if isinstance(node, ast.ClassDef) and name == f"{node.name}.apply":
            return _definition(node.body, "forward")[0], True
        if isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets):
            return _definition(statements[: statements.index(node)], ast.unparse(node.value))
    return None, False


def _arguments(function: ast.FunctionDef) -> Iterator[tuple[str, str, str]]:
    """Each parameter's name, value and description."""
    positional, given = function.args.posonlyargs + function.args.args, function.args.defaults
    defaults = [*[None] * (len(positional) - len(given)), *given, *function.args.kw_defaults]
    for parameter, default in zip(positional + function.args.kwonlyargs, defaults, strict=True):
        yield parameter.arg, ast.unparse(default) if default else FILL_IN, one_line(ast.unparse(parameter), 60)
    if function.args.vararg:
        yield "", FILL_IN, f"*{function.args.vararg.arg}"
