"""Recognises, without running them, the statements that register torch.library operators, and the calls of those."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping

_REGISTERS = re.compile(r"(custom|triton)_op$|(^|\.)(define|impl|_?register_(fake|autograd|kernel|vmap|autocast))$")
_EXTENDS = re.compile(r"register_(fake|autograd|kernel|vmap|autocast|torch_dispatch)$")
_NAME = re.compile(r"\s*(?:\w+::)?(\w+)(?:\.\w+)?(?:\(.*)?", re.DOTALL)  # alone, or at the start of a schema
_CALL = re.compile(r"(\bops\.(?!aten\.|prims\.|_C\.)\w+\.)(\w+)")


def as_global(operator: str) -> str:
    """Stands for an operator among a module's global names, which it cannot be mistaken for."""
    return f"::{operator.rpartition('::')[2]}"


def operators_called(code: str) -> set[str]:
    """The names in `torch.ops.library.name`. A helper may hide the library of a registration, so none is kept."""
    return {name for _, name in _CALL.findall(code)}


def with_calls_renamed(code: str, names: Mapping[str, str]) -> str:
    return _CALL.sub(lambda call: call[1] + names.get(call[2], call[2]), code)


def operator_literals(node: ast.AST, called: Collection[str] = ()) -> Iterator[tuple[str, ast.expr]]:
    """Each operator that the statement registers something for, with the string that names it.

    A project's own helper may be called anything, and is recognised by being given the name of a `called` operator.
    """
    for call in calls_on_import(node):
        given = [*call.args[:2], *(item.value for item in call.keywords if re.search("name|schema", item.arg or ""))]
        literal = next(filter(_leading_text, given), None)
        name = _NAME.fullmatch(_leading_text(literal)) if literal else None
        if literal and name and (name[1] in called or _REGISTERS.search(ast.unparse(call.func))):
            yield name[1], literal


def is_registration(node: ast.AST, called: Collection[str] = ()) -> bool:
    functions = (ast.unparse(call.func) for call in calls_on_import(node))
    return any(map(_EXTENDS.search, functions)) or any(operator_literals(node, called))


def calls_on_import(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    deferred = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    for child in getattr(node, "decorator_list", ()) if deferred else ast.iter_child_nodes(node):
        yield from calls_on_import(child)


def _leading_text(node: ast.expr) -> str:
    """Also of `"name" + schema` and of an f-string."""
    while isinstance(node, ast.BinOp) or (isinstance(node, ast.JoinedStr) and node.values):
        node = node.left if isinstance(node, ast.BinOp) else node.values[0]
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
