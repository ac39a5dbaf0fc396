"""Reads the code that builds, changes and consults a dict of keywords."""

import ast
from collections.abc import Iterator

from teco.tools.knobs.syntax import assignments, called, find_all, is_variable, stored

# An entry with its key, or with None for a whole dict that is merged in.
Part = tuple[str | None, ast.expr]


def parts(node: ast.expr | None) -> list[Part] | None:
    """What a new dict is made of, with later parts winning. None when the expression does not show it."""
    match node:
        case ast.Dict(keys=keys, values=values) if all(key is None or _text(key) for key in keys):
            return [(_text(key), value) for key, value in zip(keys, values, strict=True)]
        case ast.Call(func=ast.Name(id="dict")):
            return _arguments(node)
        case ast.Call(func=ast.Attribute(value=original, attr="copy"), args=[]):
            return [(None, original)]
        case ast.Call(args=[original]) if called(node) in ("copy", "deepcopy"):
            return [(None, original)]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return [(None, left), (None, right)]
        case ast.Constant(value=None):
            return []
    return None


def dict_items(node: ast.expr | None) -> dict[str, ast.expr]:
    """The entries that `{"a": 1}` or `dict(a=1)` spells out."""
    return {key: value for key, value in parts(node) or () if key}


def lookup(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The dict and the key of `config["A"]`, `config.get("A")` or `config.pop("A")`."""
    match node:
        case ast.Subscript(value=table, slice=ast.Constant(value=str(key)), ctx=ast.Load()):
            return table, key
        case ast.Call(func=ast.Attribute(value=table, attr="get" | "pop"), args=[ast.Constant(value=str(key)), *_]):
            return table, key
    return None


def rebinding(statement: ast.AST, variable: str) -> ast.expr | None:
    """The value of `variable = ...`, or of the unpacking that sets the variable."""
    return next((value for target, value in assignments(statement) if variable in stored(target)), None)


def update(statement: ast.AST, variable: str) -> list[Part]:
    """What a simple statement puts into the dict that the variable holds."""
    match statement:
        case ast.AugAssign(target=ast.Name(id=name), op=ast.BitOr(), value=value) if name == variable:
            return [(None, value)]
        case ast.Expr(ast.Call(func=ast.Attribute(ast.Name(id=name), method)) as call) if name == variable:
            if method == "setdefault" and len(call.args) == 2 and _text(call.args[0]):
                return [(_text(call.args[0]), call)]
            return _arguments(call) if method == "update" else []
    return [
        (key, value) if (key := _text(target.slice)) else (None, target)
        for target, value in assignments(statement)
        if isinstance(target, ast.Subscript) and is_variable(target.value, variable)
    ]


def values_given(statement: ast.stmt, variable: str, key: str) -> list[ast.expr | None]:
    """Each value that the statement, or one inside it, may give the entry. None stands for one that is not shown."""
    given: list[Part] = []
    for node in ast.walk(statement):
        given += update(node, variable)
        if value := rebinding(node, variable):
            given.append((None, value))
        elif isinstance(node, ast.For) and variable in stored(node.target):
            given.append((None, node.target))
    return list(_values(given, variable, key))


def always_rebinds(statement: ast.stmt, variable: str) -> bool:
    """Whether the dict that the variable held before is gone afterwards."""
    match statement:
        case ast.If(body=body, orelse=orelse):
            return all(any(always_rebinds(inner, variable) for inner in arm) for arm in (body, orelse))
        case ast.With(body=body):
            return any(always_rebinds(inner, variable) for inner in body)
    value = rebinding(statement, variable)
    return value is not None and not any(is_variable(node, variable) for node in ast.walk(value))


def consults(statement: ast.stmt, variable: str, key: str) -> bool:
    """Whether it may read the entry: by its key, or by handing the dict on."""
    handed = [value for call in find_all(statement, ast.Call) if parts(call) is None for _, value in _arguments(call)]
    handed += [found[0] for node in ast.walk(statement) if (found := lookup(node)) and found[1] == key]
    return any(is_variable(value, variable) for value in handed)


def _values(given: list[Part], variable: str, key: str) -> Iterator[ast.expr | None]:
    for name, value in given:
        if name == key:
            yield value
        elif name is not None or is_variable(value, variable):
            continue
        elif isinstance(value, ast.IfExp):
            yield from _values([(None, value.body), (None, value.orelse)], variable, key)
        else:
            inner = parts(value)
            yield from [None] if inner is None else _values(inner, variable, key)


def _arguments(call: ast.Call) -> list[Part]:
    return [*((None, value) for value in call.args), *((item.arg, item.value) for item in call.keywords)]


def _text(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
